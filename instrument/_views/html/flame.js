// The flame graph is Plotly's icicle. It is given only the boxes in view, so that each label can be cut to fit.
(() => {
  if (!data.flame) return;
  const [plot, readout, everything] = ["flame", "box", "all-paths"].map(byId);
  const [ROW, MOST_ROWS, NARROWEST, READABLE, LETTER] = [24, 18, 3, 48, 6.8];
  const MEASURES = ["time", "CPU time", "memory growth"];
  const boxes = data.flame.boxes.map(([parent, label, kind, ...weights], id) => ({
    id, parent, kind, weights, label: data.flame.labels[label], children: [],
  }));
  for (const box of boxes) (box.parent = boxes[box.parent])?.children.push(box);
  // `top` is the selected path's box, and `root` the one that was zoomed into.
  let [measure, top, root, cursor] = [0, boxes[0], boxes[0], boxes[0]];
  let listening = false;

  const weight = (box) => box.weights[measure];
  const childrenOf = (box) => box.children.filter(weight).sort((a, b) => weight(b) - weight(a));
  // Plotly reads some tags and entities in a label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  function size(bytes) {
    const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
    return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  function say(box) {
    const share = `${+((100 * weight(box)) / weight(top)).toFixed(1)}% of the ${MEASURES[measure]}`;
    const hint = box === root && root !== top ? " · select it again to zoom out" : "";
    readout.textContent = `${box.label} · ${(measure === 2 ? size : duration)(weight(box))} · ${share}${hint}`;
  }

  function fitted({ label, kind }, pixels) {
    const room = Math.floor((pixels - 8) / LETTER);
    const name = kind && label.length > room ? label.split(" (")[0] : label;
    return room < 4 ? " " : plain(clip(name, room));
  }

  function draw() {
    plot.hidden = !root || !weight(root);
    if (plot.hidden) return void (readout.textContent = `No ${MEASURES[measure]} was sampled here.`);
    const pixels = (box) => (weight(box) / weight(root)) * plot.clientWidth;
    const shown = [];
    // A deep stack that is too narrow to read must not set the height.
    const reach = (box) => 1 + Math.max(0, ...childrenOf(box).filter((child) => pixels(child) >= READABLE).map(reach));
    const most = Math.min(MOST_ROWS, reach(root) + 1);
    let [rows, deeper] = [0, false];
    (function visit(box, depth) {
      const wide = childrenOf(box).filter((child) => pixels(child) >= NARROWEST || child === cursor);
      const children = depth < most ? wide : [];
      deeper ||= children.length < wide.length;
      shown.push([box, Math.max(0, weight(box) - children.reduce((sum, child) => sum + weight(child), 0))]);
      rows = Math.max(rows, depth);
      for (const child of children) visit(child, depth + 1);
    })(root, 1);
    if (!shown.some(([box]) => box === cursor)) return (root = cursor), draw();
    const each = (get) => shown.map(([box]) => get(box));
    const marked = (box) => box === cursor && plot.matches(":focus-visible");
    const fills = ["c0", "c1", "c8"].map(css);
    const trace = {
      type: "icicle",
      ids: each((box) => `b${box.id}`),
      parents: each((box) => (box === root ? "" : `b${box.parent.id}`)),
      labels: each((box) => fitted(box, pixels(box))),
      values: shown.map(([, own]) => own),
      marker: { colors: each((box) => (marked(box) ? css("ink") : fills[box.kind])), line: { color: css("card"), width: 1 } },
      textfont: { color: each((box) => css(marked(box) ? "card" : "bar-ink")), size: 11 },
      root: { color: marked(root) ? css("ink") : fills[root.kind] },
      tiling: { orientation: "v" },
      leaf: { opacity: 1 },
      pathbar: { visible: false },
      textposition: "middle left",
      textinfo: "label",
      hoverinfo: "none",
    };
    const layout = {
      width: plot.clientWidth,
      height: rows * ROW,
      margin: { l: 0, r: 0, t: 0, b: 0 },
      paper_bgcolor: "rgba(0,0,0,0)",
      font: { family: css("font") },
    };
    Plotly.react(plot, [trace], layout, { displayModeBar: false });
    say(cursor);
    if (deeper) readout.append(" · select a box to see deeper");
    if (listening) return;
    listening = true;
    const boxOf = ({ points }) => boxes[points[0].id.slice(1)];
    plot.on("plotly_hover", (event) => say(boxOf(event)));
    // False keeps Plotly from zooming by itself.
    plot.on("plotly_icicleclick", (event) => (zoom(boxOf(event)), false));
  }

  function zoom(box) {
    root = cursor = box === root && root !== top ? root.parent : box;
    everything.disabled = root === boxes[0];
    draw();
  }

  function show(path) {
    top = root = cursor = boxes[data.flame.tops[path]];
    everything.disabled = !path;
    byId("scope").textContent = path ? namesOf(path).join("/") : "The whole run";
    const [hottest, growth] = data.flame.lines[data.flame.linesOf[path]] ?? [];
    const none = (words) => make("p", "hint", top && !hottest ? "Not in this page. Use: instrument report --under PATH" : words);
    byId("hottest").replaceChildren(hottest?.length ? linesList(hottest) : none("None was sampled."));
    byId("growth").replaceChildren(growth?.length ? linesList(growth) : none("At no line by 1 MiB or more."));
    for (const button of document.querySelectorAll("#spans [data-path]")) button.ariaCurrent = +button.dataset.path === path;
    draw();
  }

  plot.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.altKey || event.metaKey) return;
    const sibling = (step) => {
      const siblings = cursor === root ? [] : childrenOf(cursor.parent);
      return siblings[siblings.indexOf(cursor) + step];
    };
    const moves = {
      ArrowDown: () => childrenOf(cursor)[0],
      ArrowUp: () => cursor !== top && cursor.parent,
      ArrowLeft: () => sibling(-1),
      ArrowRight: () => sibling(1),
    };
    if (event.key in moves) (cursor = moves[event.key]() || cursor), draw();
    else if (event.key === "Enter") zoom(cursor);
    else if (event.key === "Escape") (root = null), zoom(top);
    else return;
    event.preventDefault();
  });
  const measures = document.querySelectorAll("[data-measure]");
  for (const button of measures) {
    button.addEventListener("click", () => {
      for (const other of measures) other.ariaPressed = other === button;
      [measure, root, cursor] = [+button.dataset.measure, top, top];
      draw();
    });
  }
  everything.addEventListener("click", () => show(0));
  on("path", (path) => {
    show(path);
    goTo(byId("functions"), plot.hidden ? byId("functions") : plot);
  });
  plot.addEventListener("keyup", ({ key }) => key === "Tab" && draw());
  plot.addEventListener("blur", draw);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  show(0);
})();

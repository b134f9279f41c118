// The flame graph is Plotly's icicle. It is given only the boxes in view, so that each label can be cut to fit.
(() => {
  if (!stacks) return;
  const [plot, readout] = ["flame", "box"].map(byId);
  const [ROW, MOST_ROWS, NARROWEST, READABLE, LETTER, LEAST_STATE] = [24, 18, 3, 48, 7, 0.1];
  const MEASURES = { time: "time", cpu: "CPU time", memory: "memory growth" };
  // Two more kinds of box: the state at the end of a stack, and the time that has no stack.
  const [STATE, UNEXPLAINED] = ["state", "unexplained"];
  // `top` is the box of the chosen path or of the whole run, and `root` the one that was zoomed into.
  let [measure, path, top, root, cursor] = ["time", 0];
  let [inView, listening] = [new Map(), false];

  const childrenOf = (box) => [...box.children.values()].sort((a, b) => b.weight - a.weight);
  // Plotly reads some tags and entities in a label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  // The run and a range have shares of the wall clock. One path has the time of its own threads, as its lines do.
  const figure = () => (measure !== "time" ? measure : path ? "time" : "clock");

  function grow() {
    const grown = new Map();
    let count = 0;
    function add(parent, key, label, kind) {
      if (parent?.children.has(key)) return parent.children.get(key);
      const box = { id: `b${count++}`, parent, label, kind, weight: 0, states: {}, children: new Map() };
      parent?.children.set(key, box);
      return box;
    }
    function boxOf(stored) {
      const missing = [];
      for (let at = stored; at && !grown.has(at); at = at.parent) missing.push(at);
      for (const each of missing.reverse()) grown.set(each, add(grown.get(each.parent), each, each.label, each.kind));
      return grown.get(stored);
    }
    const whole = boxOf(stacks.boxes[0]);
    if (choice.time) whole.label = choice.time.title;
    for (const cell of choice.time?.cells ?? stacks.run) {
      const weight = cell[figure()];
      if (!(weight > 0)) continue;
      const hasState = !["unknown", "program"].includes(cell.state);
      const end = hasState ? add(boxOf(cell.box), cell.words, cell.words, STATE) : boxOf(cell.box);
      for (let box = end; box; box = box.parent) {
        box.weight += weight;
        box.states[cell.state] = (box.states[cell.state] ?? 0) + weight;
      }
    }
    const left = figure() === "clock" ? (choice.time ?? data.stacks).duration - whole.weight : 0;
    if (left > 1e-3 * whole.weight) {
      add(whole, UNEXPLAINED, "not explained", UNEXPLAINED).weight = left;
      whole.weight += left;
    }
    top = root = cursor = grown.get(stacks.boxes[data.stacks.tops[path]]);
  }

  const statesOf = (box) => Object.entries(box.states).sort((a, b) => b[1] - a[1]);
  // Spans and the time without a stack are no code. Memory grows in no time, and so in no state.
  const isNeutral = (box) => box.kind === stacks.SPAN || box.kind === UNEXPLAINED;
  const stateOf = (box) => (isNeutral(box) || measure === "memory" ? null : statesOf(box)[0][0]);

  function say(box) {
    const amount = (measure === "memory" ? size : duration)(box.weight);
    const share = `${percent(box.weight / top.weight)} of the ${figure() === "clock" ? "wall clock" : MEASURES[measure]}`;
    const notable = statesOf(box).filter(([state, weight]) => state !== "unknown" && weight >= LEAST_STATE * box.weight);
    const states = box.kind === STATE ? [] : notable;
    const parts = states.map(([state, weight]) => `${state} ${percent(weight / box.weight)}`).join(", ");
    const hint = box === root && root !== top ? "select it again to zoom out" : "";
    readout.textContent = [box.label, amount, share, parts, hint].filter(Boolean).join(" · ");
  }

  function fitted({ label, kind }, pixels) {
    const room = Math.floor((pixels - 8) / LETTER);
    const isFrame = kind === stacks.OWN || kind === stacks.LIBRARY;
    const text = plain(clip(isFrame && label.length > room ? label.split(" (")[0] : label, room));
    if (room < 4) return " ";
    return kind === stacks.OWN ? `<b>${text}</b>` : kind === STATE ? `<i>${text}</i>` : text;
  }

  function draw() {
    plot.hidden = !root?.weight;
    if (plot.hidden) {
      stacks.fillLegend(byId("flame-legend"), new Set());
      readout.textContent = `No ${MEASURES[measure]} was sampled here.`;
      return;
    }
    const pixels = (box) => (box.weight / root.weight) * plot.clientWidth;
    const shown = [];
    // A deep stack that is too narrow to read must not set the height.
    const reach = (box) => 1 + Math.max(0, ...childrenOf(box).filter((child) => pixels(child) >= READABLE).map(reach));
    const most = Math.min(MOST_ROWS, reach(root) + 1);
    let [rows, deeper] = [0, false];
    (function visit(box, depth) {
      const wide = childrenOf(box).filter((child) => pixels(child) >= NARROWEST || child === cursor);
      const children = depth < most ? wide : [];
      deeper ||= children.length < wide.length;
      shown.push([box, Math.max(0, box.weight - children.reduce((sum, child) => sum + child.weight, 0))]);
      rows = Math.max(rows, depth);
      for (const child of children) visit(child, depth + 1);
    })(root, 1);
    if (!shown.some(([box]) => box === cursor)) return (root = cursor), draw();
    const each = (get) => shown.map(([box]) => get(box));
    const isMarked = (box) => box === cursor && plot.matches(":focus-visible");
    const fills = Object.fromEntries(stacks.states.map((state) => [state, css(`state-${state}`)]));
    const [ink, card, barInk, neutral, growth] = ["ink", "card", "bar-ink", "edge", "c9"].map(css);
    const fill = (box) => (isMarked(box) ? ink : isNeutral(box) ? neutral : (fills[stateOf(box)] ?? growth));
    const isHatched = (box) => !isMarked(box) && stateOf(box) && stacks.isWait(stateOf(box));
    const pattern = { shape: each((box) => (isHatched(box) ? "/" : "")), bgcolor: each(fill), fgcolor: css("hatch"), size: 6, solidity: 0.2 };
    const trace = {
      type: "icicle",
      ids: each((box) => box.id),
      parents: each((box) => (box === root ? "" : box.parent.id)),
      labels: each((box) => fitted(box, pixels(box))),
      values: shown.map(([, own]) => own),
      marker: { colors: each(fill), pattern, line: { color: card, width: 1 } },
      textfont: { color: each((box) => (isMarked(box) ? card : isNeutral(box) ? ink : barInk)), size: 11 },
      root: { color: fill(root) },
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
    inView = new Map(each((box) => [box.id, box]));
    stacks.fillLegend(byId("flame-legend"), new Set(each(stateOf)));
    say(cursor);
    if (deeper) readout.append(" · select a box to see deeper");
    if (listening) return;
    listening = true;
    const boxOf = ({ points }) => inView.get(points[0].id) ?? cursor;
    plot.on("plotly_hover", (event) => say(boxOf(event)));
    // False keeps Plotly from zooming by itself.
    plot.on("plotly_icicleclick", (event) => (zoom(boxOf(event)), false));
  }

  function zoom(box) {
    root = cursor = box === root && root !== top ? root.parent : box;
    if (root !== top) emit("zoomed");
    readout.classList.add("raised");
    draw();
    // The graph has become shorter, and on a small screen all of it may now lie above the screen.
    if (plot.getBoundingClientRect().top < 0) plot.scrollIntoView({ block: "start" });
  }

  function show(chosenPath) {
    path = chosenPath;
    readout.classList.remove("raised");
    byId("scope").textContent = choice.time?.title ?? (path ? namesOf(path).join("/") : data.whole);
    for (const button of document.querySelectorAll("#spans [data-path]")) button.ariaCurrent = +button.dataset.path === path;
    grow();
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
  function measureBy(name) {
    measure = name;
    for (const button of measures) button.ariaPressed = button.dataset.measure === name;
    lineTable.orderBy(name);
    show(path);
  }
  for (const button of measures) button.addEventListener("click", () => measureBy(button.dataset.measure));
  on("measure", measureBy);
  on("time", (time) => time && show(0));
  on("scope", show);
  on("path", () => goTo(byId("lines") ?? byId("functions"), plot.hidden ? byId("functions") : plot));
  plot.addEventListener("keyup", ({ key }) => key === "Tab" && draw());
  plot.addEventListener("blur", draw);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  show(0);
})();

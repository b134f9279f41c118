// The table of lines and programs. It shows whichever rows it is given: the run's, a path's or a range's.
const lineTable = (() => {
  const [FIRST_ROWS, LEAST_SHARE, LEAST_STATE, LEAST_GROWTH] = [8, 0.005, 0.1, 2 ** 20];
  const [table, scope, empty, more] = ["line-table", "lines-scope", "no-lines", "more-lines"].map(byId);
  const WEIGHTS = { time: (row) => row.share, cpu: (row) => row.cpu ?? 0, memory: (row) => row.growth };
  const NOTHING = { time: "No line was sampled here.", cpu: "No line used CPU here.", memory: "Memory grew at no line here." };
  let [rows, order, isExpanded, whyEmpty] = [[], "time", false, ""];

  const label = (place) => data.lines.places[place][0];
  const source = (place) => data.lines.places[place][1];
  // A `Row` of lines.py.
  const named = ([place, share, time, cpu, growth, states, words]) => ({ place, share, time, cpu, growth, states, words });
  const title = (place) => [label(place), source(place) && make("code", "source", source(place))];

  // The bar's length is the row's part of the heaviest, and its pieces are the row's states.
  function statesOf(row, length) {
    const states = Object.entries(row.states).sort((a, b) => b[1] - a[1]);
    const total = states.reduce((sum, [, seconds]) => sum + seconds, 0);
    const pieces = states.map(([state, seconds]) => {
      const piece = Object.assign(make("i", `state-${state}`), { title: `${state} ${duration(seconds)}` });
      piece.style.flexGrow = seconds / total;
      return piece;
    });
    const bar = make("div", "states", ...pieces);
    bar.style.width = `${100 * length}%`;
    const notable = states.filter(([, seconds]) => seconds >= LEAST_STATE * total);
    const parts = notable.length > 1 ? notable.map(([state, seconds]) => `${state} ${duration(seconds)}`).join(", ") : "";
    return [bar, make("small", "", [row.words, parts].filter(Boolean).join(" · "))];
  }

  function draw() {
    if (!table) return;
    const weight = WEIGHTS[order];
    const least = { time: 0, cpu: Number.MIN_VALUE, memory: LEAST_GROWTH }[order];
    // Among the lines that have next to no share, a long wait says more than a few samples of start-up.
    const rank = (row) => (order === "time" && row.share < LEAST_SHARE ? 0 : weight(row));
    const hasAFigure = (row) => row.share || row.time || row.cpu || Math.abs(row.growth) >= LEAST_GROWTH;
    const ordered = rows.filter((row) => hasAFigure(row) && weight(row) >= least).sort((a, b) => rank(b) - rank(a) || b.time - a.time);
    const first = ordered.filter((row, at) => at < FIRST_ROWS || data.lines.stalled.includes(row.place));
    const drawn = (isExpanded ? ordered : first).map((row) => {
      const growth = Math.abs(row.growth) >= LEAST_GROWTH ? size(row.growth) : "";
      const figures = [percent(row.share), duration(row.time), row.cpu === null ? "" : duration(row.cpu), growth];
      const states = statesOf(row, weight(row) / (weight(ordered[0]) || 1));
      return make("tr", "", make("td", "", ...title(row.place)), ...figures.map((each) => make("td", "", each)), make("td", "", ...states));
    });
    table.tBodies[0].replaceChildren(...drawn);
    for (const heading of table.querySelectorAll("[data-order]")) heading.ariaSort = heading.dataset.order === order ? "descending" : null;
    empty.hidden = ordered.length > 0;
    empty.textContent = whyEmpty || NOTHING[order];
    more.hidden = ordered.length === first.length;
    more.textContent = isExpanded ? "Show fewer" : `Show ${ordered.length - first.length} more`;
  }

  // `given` is undefined for a part of the run whose rows did not fit in the page.
  function show(given, words) {
    rows = (given ?? []).map(named);
    whyEmpty = given ? "" : "Its lines are not in this page. Use: instrument report --under PATH";
    if (scope) scope.textContent = words;
    draw();
  }

  function showPath(path) {
    if (path) show(data.lines.ofPath[path], namesOf(path).join("/"));
    else show(data.lines.run, data.whole);
  }

  function orderBy(name) {
    order = name;
    draw();
  }

  // A short list for a narrow place.
  function compact(given) {
    const items = given.map(named).map((row) => {
      const name = make("span", "", ...title(row.place), row.words && make("small", "", row.words));
      return make("li", "", name, make("span", "", duration(row.time)), make("span", "", percent(row.share)));
    });
    return make("ol", "compact", ...items);
  }

  for (const heading of table?.querySelectorAll("[data-order]") ?? []) {
    heading.addEventListener("click", () => {
      orderBy(heading.dataset.order);
      emit("measure", order);
    });
  }
  more?.addEventListener("click", () => {
    isExpanded = !isExpanded;
    draw();
  });
  showPath(0);
  return { show, showPath, orderBy, compact, label, source };
})();

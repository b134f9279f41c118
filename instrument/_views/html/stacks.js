// The sampled stacks over time, as states.py gives them. Null for a run that has none.
const stacks = (() => {
  if (!data.stacks) return null;
  const { step, firstSlice, sampled, stateWords, words } = data.stacks;
  const [SPAN, OWN, LIBRARY, PROGRAM] = [0, 1, 2, 3];
  const [PARTS_OF_A_SLICE, NEARLY_ALL, LEAST_UNEXPLAINED, NO_LINE] = [10_000, 0.75, 0.005, -1];
  const AT_WORK = ["cpu", "gc", "native", "program", "unknown"];

  const boxes = data.stacks.boxes.map(([parent, label, kind]) => ({ parent, kind, label: data.stacks.labels[label] }));
  for (const box of boxes) box.parent = boxes[box.parent];
  const why = (state, number) => ({ state, words: words[number] || stateWords[state] });
  const entries = data.stacks.entries.map(([box, state, number, line, call, timePart]) => ({
    box: boxes[box], ...why(state, number), line, call, timePart,
  }));
  const bands = data.stacks.bands.map(([process, thread, count]) => ({
    process, thread, count, label: [process, thread].filter(Boolean).join(" · "), slices: data.stacks.cells.map(() => []),
  }));

  // A cell is what one band did at one stack, in one state, in one slice. Its times are seconds.
  data.stacks.cells.forEach((numbers, slice) => {
    for (let at = 0; at < numbers.length; at += 6) {
      const [band, entry] = [bands[numbers[at]], entries[numbers[at + 1]]];
      const [wall, clock, cpu] = numbers.slice(at + 2, at + 5).map((parts) => (parts * step) / PARTS_OF_A_SLICE);
      band.slices[slice].push({ ...entry, band, wall, time: wall * entry.timePart, clock, cpu, memory: numbers[at + 5] * 1024 });
    }
  });
  // The totals of the whole run have the same form, without a band or a line.
  const run = data.stacks.run.map(([box, state, number, clock, time, cpu, memory]) => ({
    box: boxes[box], ...why(state, number), clock, time, cpu, memory,
  }));

  const sliceAt = (time) => Math.floor((time - firstSlice) / step);
  const startOf = (slice) => firstSlice + slice * step;
  const sum = (cells, figure) => cells.reduce((total, cell) => total + cell[figure], 0);

  function groups(cells, keyOf) {
    const found = new Map();
    for (const cell of cells) {
      const key = keyOf(cell);
      if (!found.has(key)) found.set(key, []);
      found.get(key).push(cell);
    }
    return [...found.values()];
  }

  // The cells in groups that agree in `field`, each as its first cell and its total, the largest first.
  function ranked(cells, field, figure = "wall") {
    const totals = groups(cells, (cell) => cell[field]).map((group) => [group[0], sum(group, figure)]);
    return totals.filter(([, total]) => total > 0).sort((a, b) => b[1] - a[1]);
  }

  // Any work is slower without a CPU, so that says least about it. The report words a line's cause in the same way.
  function mainCause(cells, figure = "wall") {
    const found = ranked(cells, "words", figure).map(([cell]) => cell);
    const other = found.find((cell) => cell.state !== "runnable");
    return other && ["cpu", "gc", "native", "gil"].includes(other.state) ? other : found[0];
  }

  // Stacks are known only by whole slices, so a range grows or shrinks to the nearest edges.
  function between(from, to) {
    const nearest = [sliceAt(from + step / 2), sliceAt(to + step / 2)];
    const middle = sliceAt((from + to) / 2);
    const [first, last] = nearest[0] < nearest[1] ? nearest : [middle, middle + 1];
    const earliest = data.stacks.isCut ? (sampled?.[0] ?? Infinity) : data.extent[0];
    const [start, end] = [Math.max(startOf(first), earliest), Math.min(startOf(last), data.extent[1])];
    if (end <= start) return { start: from, end: to, duration: 0, cells: [] };
    const cells = bands.flatMap((band) => band.slices.slice(Math.max(0, first), Math.max(0, last)).flat());
    const explained = sum(cells, "clock");
    return { start, end, cells, duration: data.stacks.isOfOnePath ? explained : Math.max(end - start, explained) };
  }

  // A line is named with a library's call only if that took nearly all of its time.
  function placeOf(cells) {
    const [[heaviest, wall] = []] = ranked(cells, "call");
    return heaviest && wall >= NEARLY_ALL * sum(cells, "wall") ? heaviest.call : cells[0].line;
  }

  // The rows for `lineTable`, with shares of the range's wall clock.
  function rowsOf({ cells, duration }) {
    const counted = cells
      .filter((cell) => cell.line !== NO_LINE)
      .map((cell) => (cell.state === "program" ? { ...cell, time: cell.wall } : cell))
      .filter((cell) => cell.time || cell.clock || cell.cpu || cell.memory);
    const rows = groups(counted, (cell) => cell.line).map((group) => {
      const states = Object.fromEntries(ranked(group, "state", "time").map(([cell, time]) => [cell.state, time]));
      const cause = mainCause(group, "clock") ?? mainCause(group, "time");
      const figures = ["time", "cpu", "memory"].map((figure) => sum(group, figure));
      return [placeOf(group), sum(group, "clock") / (duration || 1), ...figures, states, cause?.words ?? ""];
    });
    rows.sort((a, b) => b[1] - a[1] || b[2] - a[2]);
    const left = duration - sum(cells, "clock");
    if (left > LEAST_UNEXPLAINED * duration) rows.push([data.stacks.unexplained, left / duration, left, null, 0, {}, ""]);
    return rows;
  }

  // Innermost first, without the spans above them.
  function framesOf(box) {
    const frames = [];
    for (let at = box; at.kind !== SPAN; at = at.parent) frames.push(at);
    return frames;
  }

  // A wait is hatched as well as coloured.
  const isWait = (state) => !AT_WORK.includes(state);
  const swatch = (state) => make("i", `swatch state-${state}${isWait(state) ? " wait" : ""}`);

  function fillLegend(list, present) {
    const item = ([state, meaning]) => make("li", "", swatch(state), make("b", "", state), make("span", "", ` ${meaning}`));
    list.replaceChildren(...Object.entries(stateWords).filter(([state]) => present.has(state)).map(item));
  }

  return {
    ...{ SPAN, OWN, LIBRARY, PROGRAM, NO_LINE, boxes, bands, run, step, states: Object.keys(stateWords) },
    ...{ sliceAt, startOf, between, sum, groups, ranked, mainCause, placeOf, rowsOf, framesOf, isWait, swatch, fillLegend },
  };
})();

// The moment or range that the reader has chosen. The timeline, its panel, the lines and the flame graph all follow it.
const choice = (() => {
  const state = { time: null, choose, clear, clockTime };

  // As on the axis, and with enough digits to tell `precision` seconds apart.
  function clockTime(seconds, precision) {
    const digits = Math.max(0, Math.min(9, Math.ceil(-Math.log10(precision) - 1e-9)));
    return `${seconds.toFixed(digits)} s${seconds >= 600 ? ` (${duration(seconds)})` : ""}`;
  }

  function title(from, to, { start, end }) {
    const precision = stacks?.step ?? Math.max((to - from) / 100, 1e-3);
    if (from < to) return `From ${clockTime(start, precision)} to ${clockTime(end, precision)}`;
    const around = end - start > 0.05 ? `, in a slice of ${duration(end - start)}` : "";
    return `At ${clockTime(from, Math.min(precision, 1))}${around}`;
  }

  // The lines and the flame graph may get shorter. If the page did too, the timeline could slide from under the pointer.
  const holdThePage = () => (document.body.style.minHeight = `${scrollY + innerHeight}px`);

  // A moment has `from` and `to` equal. `about` may name the `band`, `span` or `stall` that led to it.
  function choose(from, to, about = {}) {
    holdThePage();
    const found = stacks?.between(from, to) ?? { start: from, end: to, duration: 0, cells: [] };
    state.time = { from, to, ...found, title: title(from, to, found), ...about };
    if (stacks) lineTable.show(stacks.rowsOf(found), state.time.title);
    emit("time", state.time);
  }

  // With a path, the lines and the flame graph are of that path over the whole run.
  function clear(path = 0) {
    holdThePage();
    state.time = null;
    if (stacks) lineTable.showPath(path);
    emit("time", null);
    emit("scope", path);
  }

  const waysBack = document.querySelectorAll("[data-whole]");
  const offerWayBack = (isOffered) => waysBack.forEach((button) => (button.disabled = !isOffered));
  for (const button of waysBack) button.addEventListener("click", () => clear());
  on("time", offerWayBack);
  on("scope", offerWayBack);
  on("zoomed", () => offerWayBack(true));
  on("path", (path) => stacks && clear(path === data.jobPath ? 0 : path));
  return state;
})();

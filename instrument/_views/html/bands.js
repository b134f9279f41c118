// Draws a band for each thread and program, in the colours of its states. chart.js says where the bands are.
const drawBands = (() => {
  const [NARROWEST, READABLE, LEAST_STATE] = [2, 30, 0.3];

  function hatching(pen) {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const tilePen = tile.getContext("2d");
    tilePen.strokeStyle = css("hatch");
    tilePen.stroke(new Path2D("M-1 1L1 -1M0 6L6 0M5 7L7 5"));
    return pen.createPattern(tile, "repeat");
  }

  // The slices in view, several to a column where one would be too narrow to see.
  function columnsOf(band, { x, from, to }) {
    const each = Math.max(1, Math.ceil(NARROWEST / (x(stacks.step) - x(0))));
    const first = Math.max(0, stacks.sliceAt(from));
    const last = Math.min(band.slices.length - 1, stacks.sliceAt(to));
    const [earliest, latest] = data.stacks.sampled;
    const columns = [];
    for (let slice = first - (first % each); slice <= last; slice += each) {
      const [start, end] = [Math.max(earliest, stacks.startOf(slice)), Math.min(latest, stacks.startOf(slice + each))];
      const cells = band.slices.slice(slice, slice + each).flat();
      const [left, right] = [Math.max(start, from), Math.min(end, to)].map((time) => Math.round(x(time)));
      columns.push({ left, right, length: end - start, cells, cause: stacks.mainCause(cells) });
    }
    return columns;
  }

  // A column's height is divided as its time was. It is not full where the thread was not there throughout.
  function paint(pen, { left, right, length, cells }, top, height, { colors, hatch }) {
    const whole = Math.max(length, stacks.sum(cells, "wall"));
    const parts = stacks.ranked(cells, "state").sort(([a], [b]) => stacks.states.indexOf(a.state) - stacks.states.indexOf(b.state));
    let bottom = top + height;
    for (const [{ state }, seconds] of parts) {
      const part = (height * seconds) / whole;
      bottom -= part;
      for (const fill of stacks.isWait(state) ? [colors[state], hatch] : [colors[state]]) {
        pen.fillStyle = fill;
        pen.fillRect(left, bottom, right - left, part);
      }
    }
  }

  // Neighbours in one state are labelled once: with the state, and if there is room with the line.
  function label(pen, columns, middle) {
    const stretches = [];
    for (const column of columns) {
      const isFull = stacks.sum(column.cells, "wall") > column.length / 2;
      const state = isFull ? column.cause?.state : undefined;
      if (!stretches.length || stretches.at(-1).state !== state) stretches.push({ state, columns: [] });
      stretches.at(-1).columns.push(column);
    }
    pen.fillStyle = css("bar-ink");
    for (const { state, columns } of stretches) {
      const room = columns.at(-1).right - columns[0].left - 6;
      if (!state || room < READABLE) continue;
      const cells = columns.flatMap((column) => column.cells);
      const [[{ line }, seconds]] = stacks.ranked(cells, "line");
      const hasOneLine = line > 0 && seconds > stacks.sum(cells, "wall") / 2;
      const notable = stacks.ranked(cells, "state").filter(([, part]) => part >= LEAST_STATE * stacks.sum(cells, "wall"));
      const names = notable.map(([cell]) => cell.state);
      const texts = [hasOneLine && `${names.join(", ")} · ${lineTable.label(line)}`, names.join(", "), names[0]].filter(Boolean);
      const text = texts.find((each) => pen.measureText(each).width <= room);
      if (text) pen.fillText(text, columns[0].left + 4, middle);
    }
  }

  return (pen, view, height) => {
    const colors = Object.fromEntries(stacks.states.map((state) => [state, css(`state-${state}`)]));
    const hatch = hatching(pen);
    for (const band of stacks.bands) {
      const columns = columnsOf(band, view);
      for (const column of columns) paint(pen, column, band.top, height, { colors, hatch });
      label(pen, columns, band.top + height / 2 + 0.5);
    }
  };
})();

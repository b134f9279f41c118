// Plotly draws the curves and the time axis, and handles zooming. The spans and the bands of states go on a canvas
// behind it: SVG would take seconds for tens of thousands of bars, and a canvas cannot take a name for markup.
(() => {
  const [chart, plot, canvas, tip] = ["chart", "plot", "bars", "tip"].map(byId);
  const [RIGHT, BOTTOM, PANEL, TRACK_GAP, STALL_STRIP] = [14, 26, 96, 0.4, 20];
  const TOP = 8 + (data.stalls.length ? STALL_STRIP : 0);
  const bands = stacks?.bands ?? [];
  const phone = matchMedia("(max-width: 640px)");

  // Each line has its bars in order of start, and `y`, which counts lines from the top.
  const lines = data.tracks.flatMap((track) =>
    track.lines.map((numbers, at) => {
      const line = { track, first: !at, thread: track.threads[at], bars: [] };
      for (let from = 0; from < numbers.length; from += 8) line.bars.push({ ...spanOf(numbers.slice(from, from + 8), track), line });
      line.bars.sort((a, b) => a.start - b.start);
      return line;
    }),
  );
  // What went wrong is drawn last, so that nothing hides it.
  const bars = lines.flatMap((line) => line.bars);
  bars.sort((a, b) => (a.fate === KILLED) - (b.fate === KILLED) || !!a.errors - !!b.errors);

  // On a phone the labels go above their lines, and not beside them.
  let LEFT, GAP, depth, spansHeight, bandHeight, bandsEnd, inner;
  function measure() {
    [LEFT, GAP, depth] = phone.matches ? [36, 34, 0] : [132, 22, 0];
    for (const line of lines) {
      if (phone.matches && (line.first || line.thread)) depth += 0.8;
      else if (line.first && depth) depth += TRACK_GAP;
      // The process's label needs a line of its own above those of its threads.
      if (!phone.matches && line.first && line.thread) depth += 0.8;
      if (line.first) line.track.y = depth;
      line.y = depth++;
    }
    depth = Math.max(depth, bands.length ? 1 : 2);
    spansHeight = Math.min(depth * (phone.matches ? 24 : 19), phone.matches ? 440 : 560);
    bandHeight = bands.length > 16 ? 13 : 20;
    bandsEnd = spansHeight + (bands.length ? 22 : 0);
    bands.forEach((band, at) => {
      band.isFirst = band.process !== bands[at - 1]?.process;
      bandsEnd += phone.matches ? 20 : band.isFirst ? 4 : 1;
      band.top = TOP + bandsEnd;
      bandsEnd += bandHeight;
    });
    inner = bandsEnd + data.panels.length * (PANEL + GAP);
  }
  const [EARLIEST, LATEST] = [data.extent[0], data.extent[0] + (data.extent[1] - data.extent[0] || 1e-6) * 1.005];
  const whole = () => ({ "xaxis.range": [EARLIEST, LATEST], "yaxis.range": [depth, 0] });
  const panelTop = (index) => bandsEnd + GAP + index * (PANEL + GAP);
  const crowded = () => spansHeight / depth < 14;

  function figure() {
    const axis = { gridcolor: css("grid"), zeroline: false, showline: false };
    const layout = {
      height: TOP + inner + BOTTOM,
      margin: { l: LEFT, r: RIGHT, t: TOP, b: BOTTOM, pad: 4, autoexpand: false },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: css("font"), size: 11, color: css("faint") },
      showlegend: false,
      hovermode: false,
      dragmode: "zoom",
      shapes: [],
      xaxis: {
        ...axis,
        range: whole()["xaxis.range"],
        anchor: data.panels.length ? `y${data.panels.length + 1}` : bands.length ? "y9" : "y",
        ticksuffix: " s",
        exponentformat: "none",
        tickangle: 0,
        nticks: phone.matches ? 4 : 8,
      },
      yaxis: { visible: false, range: [depth, 0], fixedrange: !crowded(), domain: [1 - spansHeight / inner, 1] },
    };
    const traces = [{ x: [], y: [] }];
    if (bands.length) {
      // An empty plot over the bands lets a drag begin there.
      layout.yaxis9 = { visible: false, fixedrange: true, domain: [1 - bandsEnd / inner, 1 - spansHeight / inner] };
      traces.push({ x: [], y: [], yaxis: "y9" });
    }
    data.panels.forEach((panel, index) => {
      const y = `y${index + 2}`;
      const most = Math.max(...panel.curves.flatMap((curve) => curve.values), panel.unit === "cores" ? 1 : 0) || 1;
      // A limit far above the curve would flatten it. It is then named, not drawn.
      for (const level of panel.levels) level.drawn = !level.limit || level.value <= 10 * most;
      const levels = panel.levels.filter((level) => level.drawn);
      panel.ceiling = 1.08 * (panel.top ?? Math.max(most, ...levels.map((level) => level.value)));
      const domain = [Math.max(0, 1 - (panelTop(index) + PANEL) / inner), 1 - panelTop(index) / inner];
      layout[`yaxis${index + 2}`] = { ...axis, domain, range: [0, panel.ceiling], fixedrange: true, nticks: 4 };
      for (const { value, limit } of levels) {
        const line = { color: css(limit ? "bad" : "faint"), width: 1.2, dash: limit ? "dash" : "dot" };
        layout.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, yref: y, y0: value, y1: value, line });
      }
      const alone = panel.curves.length === 1;
      panel.curves.forEach((curve, at) => {
        curve.color = css(`line${alone ? index : at}`);
        traces.push({
          x0: EARLIEST + data.step / 2,
          dx: data.step,
          y: curve.values,
          yaxis: y,
          mode: "lines",
          line: { color: curve.color, width: 1.5 },
          fill: alone && !curve.values.slice(curve.values.findIndex((v) => v !== null)).includes(null) ? "tozeroy" : "none",
          fillcolor: `${curve.color}22`,
        });
      });
    });
    return [traces, layout, { displayModeBar: false, doubleClick: false, showTips: false, responsive: true }];
  }

  function scales() {
    const [[x0, x1], [y1, y0]] = [plot.layout.xaxis.range, plot.layout.yaxis.range];
    const width = plot.clientWidth - LEFT - RIGHT;
    const line = spansHeight / (y1 - y0);
    return {
      from: x0,
      to: x1,
      width,
      line,
      x: (seconds) => LEFT + ((seconds - x0) / (x1 - x0)) * width,
      y: (lines) => TOP + (lines - y0) * line,
      time: (pixel) => x0 + ((pixel - LEFT) / width) * (x1 - x0),
    };
  }

  function write(pen, text, x, y, room) {
    let shown = text;
    for (let keep = Math.min(text.length, Math.floor(room / 4)); pen.measureText(shown).width > room; keep -= 2) {
      if (keep < 3) return;
      shown = clip(text, keep);
    }
    pen.fillText(shown, x, y);
  }

  function drawBars(pen, { x, y, width, line }) {
    const colors = Array.from({ length: 10 }, (_, index) => css(`c${index}`));
    const [bad, ink] = [css("bad"), css("bar-ink")];
    const height = line > 4 ? line - 1 : Math.max(line, 1);
    for (const bar of bars) {
      const [left, right, top] = [Math.max(LEFT, x(bar.start)), Math.min(LEFT + width, x(bar.end)), y(bar.line.y)];
      if (right < left || top + line < TOP || top > TOP + spansHeight) continue;
      const length = right - left > 3 && bar.spans === 1 ? right - left - 0.7 : Math.max(right - left, 0.7);
      const killed = bar.fate === KILLED;
      pen.globalAlpha = bar.fate === OPEN ? 0.55 : 1;
      pen.fillStyle = killed ? bad : colors[bar.color];
      pen.fillRect(left, top, killed ? Math.max(length, 2) : length, killed ? Math.max(height, 2) : height);
      pen.globalAlpha = 1;
      if (bar.errors && !killed) {
        pen.fillStyle = bad;
        const share = length < 6 ? 1 : 0.2;
        pen.fillRect(left, top + height * (1 - share), Math.max(length, 2), Math.max(height * share, 1.5));
      }
      if (length > 26 && line >= 12) {
        const note = killed ? " (killed)" : bar.fate === OPEN ? " (open)" : bar.spans > 1 ? ` ×${bar.spans}` : "";
        pen.fillStyle = killed ? css("card") : ink;
        write(pen, bar.name + note, left + 4, top + height / 2 + 0.5, length - 7);
      }
    }
    pen.fillStyle = pen.strokeStyle = css("ink");
    if (selection.span?.line) {
      const [left, right] = [Math.max(LEFT, x(selection.span.start)), Math.min(LEFT + width, x(selection.span.end))];
      pen.lineWidth = 2;
      if (right >= left) pen.strokeRect(left - 1, y(selection.span.line.y), Math.max(right - left, 2) + 2, height);
    }
    for (const [track, time] of data.marks) {
      const [left, top] = [x(time), y(data.tracks[track].y)];
      if (left >= LEFT && left <= LEFT + width) pen.fill(new Path2D(`M${left - 4} ${top}h8l-4 7z`));
    }
  }

  function drawLabels(pen, { y, width, line }) {
    let free = TOP - 1;
    const label = (text, middle) => {
      if (middle < free + 5 || middle > TOP + spansHeight) return;
      write(pen, text, phone.matches ? LEFT : 0, middle, phone.matches ? width : LEFT - 10);
      free = middle + 7;
    };
    for (const { track, first, thread, y: at } of lines) {
      const [above, beside] = [y(at - 0.4), y(at) + Math.min(line, 19) / 2];
      pen.fillStyle = css("faint");
      if (phone.matches && (first || thread)) label([track.label, thread].filter(Boolean).join(" · "), above);
      if (phone.matches) continue;
      if (first) label(track.label, thread ? above : beside);
      if (thread) label(`  ${thread}`, beside);
      const rule = y(at - (thread ? 0.8 : 0) - TRACK_GAP / 2) - 1;
      pen.fillStyle = css("edge");
      if (first && line >= 12 && rule > TOP && rule < TOP + spansHeight) pen.fillRect(0, rule, LEFT + width, 1);
    }
    pen.fillStyle = css("ink");
    if (bands.length) pen.fillText("States of threads and programs", phone.matches ? LEFT : 0, TOP + spansHeight + 15);
    pen.fillStyle = css("faint");
    for (const band of bands) {
      if (phone.matches) write(pen, band.label, LEFT, band.top - 7, width);
      else write(pen, band.isFirst ? band.label : `  ${band.thread || band.label}`, 0, band.top + bandHeight / 2, LEFT - 10);
    }
    data.panels.forEach((panel, index) => {
      const top = TOP + panelTop(index);
      pen.fillStyle = css("ink");
      pen.fillText(phone.matches ? `${panel.title}, ${panel.unit}` : panel.title, phone.matches ? LEFT : 0, top + (phone.matches ? -21 : 8));
      pen.fillStyle = css("faint");
      if (!phone.matches) pen.fillText(panel.unit, 0, top + 23);
      let left = LEFT;
      for (const curve of panel.curves.length > 1 ? panel.curves : []) {
        pen.fillStyle = curve.color;
        write(pen, `● ${curve.name}`, left, top - 8, 110);
        left += Math.min(110, pen.measureText(`● ${curve.name}`).width) + 12;
      }
      for (const level of panel.levels) {
        const label = level.drawn ? level.label : `${level.label}, far above`;
        const height = level.drawn ? (1 - level.value / panel.ceiling) * PANEL - 8 : -8;
        pen.fillStyle = css(level.limit && level.drawn ? "bad" : "faint");
        const right = LEFT + width - (level.limit ? 0 : Math.min(190, width / 2));
        pen.fillText(label, right - pen.measureText(label).width, top + height);
      }
    });
  }

  // Each has a strip above the spans, and its edges go down through everything.
  function drawStalls(pen, { x, width }) {
    for (const stall of data.stalls) {
      const [left, right] = [Math.max(LEFT, x(stall.from)), Math.min(LEFT + width, x(stall.to))];
      if (right < left) continue;
      pen.fillStyle = pen.strokeStyle = css("warn");
      pen.fillRect(left, TOP - STALL_STRIP, Math.max(right - left, 2), STALL_STRIP - 4);
      pen.lineWidth = 1;
      pen.setLineDash([4, 3]);
      for (const edge of [x(stall.from), x(stall.to)]) {
        if (edge >= LEFT && edge <= LEFT + width) pen.stroke(new Path2D(`M${Math.round(edge) + 0.5} ${TOP - 4}v${inner + 4}`));
      }
      pen.setLineDash([]);
      pen.fillStyle = css("card");
      const text = [stall.label, "stall"].find((each) => pen.measureText(each).width < right - left - 7);
      if (text) pen.fillText(text, left + 4, TOP - STALL_STRIP / 2 - 1.5);
    }
  }

  // A moment is a line. Outside a range, the bands are veiled.
  function drawChoice(pen, { x, width }) {
    const { from, to, band, start, end } = choice.time;
    if (from < to) {
      const edges = [LEFT, x(start), x(end), LEFT + width].map((edge) => Math.max(LEFT, Math.min(edge, LEFT + width)));
      [pen.fillStyle, pen.globalAlpha] = [css("card"), 0.6];
      for (const each of bands) for (const at of [0, 2]) pen.fillRect(edges[at], each.top, edges[at + 1] - edges[at], bandHeight);
      pen.globalAlpha = 1;
    } else if (x(from) >= LEFT && x(from) <= LEFT + width) {
      pen.fillStyle = css("ink");
      pen.fillRect(x(from) - 0.75, TOP, 1.5, inner);
      if (band) pen.fillRect(x(from) - 2.5, band.top - 1, 5, bandHeight + 2);
    }
  }

  // The part whose stacks the size cap has removed must not look like a time in which nothing ran.
  function drawRemoved(pen, { x, width }) {
    const right = Math.min(LEFT + width, x(data.stacks.sampled[0]));
    if (right <= LEFT) return;
    pen.fillStyle = css("grid");
    for (const band of bands) pen.fillRect(LEFT, band.top, right - LEFT, bandHeight);
    pen.fillStyle = css("faint");
    write(pen, "removed by the size cap", LEFT + 4, bands[0].top + bandHeight / 2, right - LEFT - 8);
  }

  function draw() {
    const [ratio, scale] = [window.devicePixelRatio, scales()];
    if (!(scale.width > 0)) return; // As in a notebook's output that is collapsed.
    [canvas.width, canvas.height] = [plot.clientWidth * ratio, (TOP + inner + BOTTOM) * ratio];
    const pen = canvas.getContext("2d");
    pen.scale(ratio, ratio);
    pen.font = `11px ${css("font")}`;
    pen.textBaseline = "middle";
    pen.save();
    pen.rect(LEFT, TOP, scale.width, spansHeight);
    pen.clip();
    drawBars(pen, scale);
    pen.restore();
    if (bands.length) drawBands(pen, scale, bandHeight);
    if (bands.length && data.stacks.isCut) drawRemoved(pen, scale);
    if (choice.time) drawChoice(pen, scale);
    drawStalls(pen, scale);
    drawLabels(pen, scale);
  }

  function wordsOfBand(band, time) {
    const cells = (band.slices[stacks.sliceAt(time)] ?? []).filter((cell) => cell.wall > 0);
    const heaviest = stacks.groups(cells, (cell) => cell.line).sort((a, b) => stacks.sum(b, "wall") - stacks.sum(a, "wall"));
    const words = heaviest.slice(0, 3).map((group) => {
      const place = group[0].line === stacks.NO_LINE ? "other stacks" : lineTable.label(stacks.placeOf(group));
      return `${place}: ${stacks.mainCause(group).words}`;
    });
    return [`${band.label}, at ${choice.clockTime(time, stacks.step)}`, ...words];
  }

  // What the pointer is on: a moment, any bar, band or stall there, and the lines of its tip.
  // A finger needs more `slack` than a mouse.
  function under(event, slack = 3) {
    const box = plot.getBoundingClientRect();
    const [px, py, { x, y, line, width, time }] = [event.clientX - box.left, event.clientY - box.top, scales()];
    if (px < LEFT || px > LEFT + width) return {};
    const moment = Math.max(data.extent[0], Math.min(time(px), data.extent[1] - 1e-9));
    if (py < TOP) {
      const stall = data.stalls.find(({ from, to }) => px >= x(from) - slack && px <= x(to) + slack);
      return stall ? { stall, words: [stall.label, ...stall.words.slice(0, 1)] } : {};
    }
    if (py > TOP + spansHeight && py < TOP + bandsEnd) {
      const band = bands.find((each) => py < each.top + bandHeight + 1);
      return { moment, band, words: wordsOfBand(band, moment) };
    }
    if (py > TOP + spansHeight) {
      const values = data.panels.flatMap(({ title, unit, curves }) =>
        curves
          .map(({ name, values }) => [curves.length > 1 ? `${title}, ${name}` : title, values[Math.floor((moment - EARLIEST) / data.step)]])
          .filter(([, value]) => value != null)
          .map(([label, value]) => `${label}: ${+value.toPrecision(3)} ${unit}`),
      );
      return { moment, values, words: values.length ? [`at ${duration(moment)}`, ...values] : undefined };
    }
    const mark = data.marks.find(([track, at]) => Math.hypot(x(at) - px, y(data.tracks[track].y) + 3 - py) < 6);
    if (mark) return { moment, isMark: true, words: [...data.markTexts[mark[2]].split("\n"), `mark at ${duration(mark[1])}`] };
    const distance = (bar) => Math.max(x(bar.start) - px, px - x(bar.end), 0);
    const near = lines.find((each) => py >= y(each.y) && py < y(each.y) + line)?.bars.filter((bar) => distance(bar) <= slack) ?? [];
    // A failure that is drawn wider than it is lies over its neighbours, so it is what the reader points at.
    const tick = (bar) => bar.errors > 0 && x(bar.end) - x(bar.start) < 6;
    const [bar] = near.sort((a, b) => tick(b) - tick(a) || distance(a) - distance(b) || a.spans - b.spans);
    if (!bar) return { moment };
    const { title, facts, usage, attributes, error } = selection.describe(bar);
    const pairs = [...usage, ...(attributes ?? []).slice(0, 12)].map((pair) => pair.join(": "));
    return { moment, bar, words: [title, facts, error.split("\n").at(-1), ...pairs].map((each) => clip(each, 160)) };
  }

  function point(event, { words }) {
    tip.hidden = !words;
    if (!words) return;
    tip.replaceChildren(make("b", "", words[0]), words.slice(1).filter(Boolean).join("\n"));
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
    tip.style.top = `${below ? event.clientY + 18 : Math.max(0, event.clientY - tip.offsetHeight - 8)}px`;
  }

  // Where lines are too thin to read, this also zooms in on those around `line`.
  function view(from, to, line) {
    const rows = Math.min(depth, spansHeight / 19);
    const first = line && Math.max(0, Math.min(line.y - rows / 2, depth - rows));
    const vertical = line && crowded() ? { "yaxis.range": [first + rows, first] } : {};
    const isTooWide = to - from >= 1.2 * (LATEST - EARLIEST);
    Plotly.relayout(plot, { "xaxis.range": isTooWide ? [EARLIEST, LATEST] : [from, to], ...vertical });
  }

  // To zoom is to choose the range that is in view, unless the zoom only followed another choice.
  let followed = String([EARLIEST, LATEST]);
  function follow() {
    const [from, to] = plot.layout.xaxis.range;
    if (String(plot.layout.yaxis.range) !== String([depth, 0])) emit("zoomed");
    if (followed === String([from, to])) return;
    followed = String([from, to]);
    if (from <= EARLIEST && to >= data.extent[1]) choice.clear();
    else choice.choose(from, to);
  }

  function choose(from, to, about) {
    followed = String(plot.layout.xaxis.range);
    choice.choose(from, to, about);
  }

  function fit(span) {
    const margin = Math.max((span.end - span.start) * 0.05, 1e-8);
    view(span.start - margin, span.end + margin, span.line);
    choose(span.start, span.end, { span });
  }

  // Stretches the range by `factor` about the point at `share` of its width, and moves it by `shift` widths.
  function zoom(factor, shift = 0, share = shareOfTheMoment(), [from, to] = plot.layout.xaxis.range) {
    const length = Math.min(LATEST - EARLIEST, Math.max((to - from) * factor, 1e-8));
    const start = Math.max(EARLIEST, Math.min(from + (to - from) * share + length * (shift - share), LATEST - length));
    view(start, start + length);
  }

  function adoptSelected() {
    const { span } = selection;
    if (!span || span.line) return;
    const same = (bar) => bar.start === span.start && bar.path === span.path && bar.track === span.track && bar.spans === 1;
    selection.select(bars.find(same) ?? { ...span, removed: true });
  }

  // The band and the moment that the arrow keys go on from. It is null while they go from span to span.
  let cursor = bands.length && !data.hasSpans ? { band: bands[0], moment: EARLIEST } : null;

  function shareOfTheMoment() {
    const [from, to] = plot.layout.xaxis.range;
    return cursor && cursor.moment > from && cursor.moment < to ? (cursor.moment - from) / (to - from) : 0.5;
  }

  function chooseMoment(moment, about) {
    cursor = bands.length ? { band: about.band ?? bands[0], moment } : null;
    choose(moment, moment, about);
  }

  function chooseStall(stall) {
    Plotly.relayout(plot, whole());
    choose(stall.from, stall.to, { stall });
  }

  function pick(event, slack) {
    const { moment, bar, band, stall, values, isMark, words } = under(event, slack);
    point(event, isMark ? { words } : {});
    if (bar) selection.select(bar);
    // To fit a bar that is as long as the run would tell nothing new.
    const isTheRun = bar && bands.length && bar.end - bar.start > 0.98 * (data.extent[1] - data.extent[0]);
    if (stall) chooseStall(stall);
    else if (bar && !isTheRun) (cursor = null), fit(bar);
    else if (moment !== undefined) chooseMoment(moment, { band, values, span: bar });
    if (!isMark) selection.keepInView(event.clientY);
  }

  // Moves the view, if need be, so that it holds this time.
  function bringIntoView(start, end, line) {
    const [from, to] = plot.layout.xaxis.range;
    const left = end < from || start > to ? start - (to - from) / 2 : from;
    view(left, left + to - from, line);
  }

  function stepAmongSpans(along, across) {
    const { span } = selection;
    let next = lines[0]?.bars[0];
    if (span?.line && along) next = span.line.bars[span.line.bars.indexOf(span) + along];
    else if (span?.line) next = nearestBar(lines[lines.indexOf(span.line) + across], span.start);
    if (next) chooseBar(next);
    else if (across > 0 && bands.length) chooseMoment(span ? (span.start + span.end) / 2 : EARLIEST, { band: bands[0] });
  }

  function nearestBar(line, time) {
    const distance = (bar) => Math.max(bar.start - time, time - bar.end, 0);
    return line?.bars.reduce((best, bar) => (distance(bar) < distance(best) ? bar : best));
  }

  function chooseBar(bar) {
    cursor = null;
    selection.select(bar);
    bringIntoView(bar.start, bar.end, bar.line);
    choose(bar.start, bar.end, { span: bar });
  }

  function stepAmongBands(along, across) {
    const [from, to] = plot.layout.xaxis.range;
    const at = Math.min(bands.indexOf(cursor.band) + across, bands.length - 1);
    if (at < 0 && lines.length) return chooseBar(nearestBar(lines.at(-1), cursor.moment));
    const moved = Math.max(from, Math.min(cursor.moment, to)) + along * Math.max(stacks.step, (to - from) / 40);
    const moment = Math.max(EARLIEST, Math.min(moved, data.extent[1] - 1e-9));
    bringIntoView(moment, moment);
    chooseMoment(moment, { band: bands[Math.max(at, 0)] });
  }

  const step = (along, across) => (cursor ? stepAmongBands : stepAmongSpans)(along, across);
  const edges = () => plot.layout.xaxis.range;
  const keys = {
    ArrowLeft: (shift) => (shift ? zoom(1, -0.25) : step(-1, 0)),
    ArrowRight: (shift) => (shift ? zoom(1, 0.25) : step(1, 0)),
    ArrowUp: () => step(0, -1),
    ArrowDown: () => step(0, 1),
    Enter: () => !cursor && selection.span && fit(selection.span),
    Escape: () => choice.clear(),
    "[": () => cursor && cursor.moment < edges()[1] && view(cursor.moment, edges()[1]),
    "]": () => cursor && cursor.moment > edges()[0] && view(edges()[0], cursor.moment),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
  };
  chart.addEventListener("keydown", (event) => {
    if (!(event.key in keys) || event.ctrlKey || event.altKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key](event.shiftKey);
  });

  // Plotly would take every touch for a drag, and the page could not be scrolled. So it sees none.
  let gesture = null;
  function fingers({ touches }) {
    const [first, last] = [touches[0], touches[touches.length - 1]];
    const apart = Math.hypot(first.clientX - last.clientX, first.clientY - last.clientY);
    return { x: (first.clientX + last.clientX) / 2, y: first.clientY, apart };
  }
  const touch = (name, handle) =>
    chart.addEventListener(name, (event) => (event.stopPropagation(), handle(event)), { capture: true, passive: false });
  touch("touchstart", (event) => {
    gesture = { ...fingers(event), range: [...plot.layout.xaxis.range], kind: event.touches.length > 1 ? "zoom" : "tap" };
  });
  touch("touchmove", (event) => {
    if (!gesture) return;
    const [now, { width }] = [fingers(event), scales()];
    const [dx, dy] = [now.x - gesture.x, now.y - gesture.y];
    if (gesture.kind === "tap" && Math.hypot(dx, dy) > 8) gesture.kind = Math.abs(dx) > Math.abs(dy) ? "zoom" : "scroll";
    if (gesture.kind !== "zoom") return;
    // Or the browser begins a fling that moves nothing, and takes the next tap as the wish to stop it.
    if (event.cancelable) event.preventDefault();
    const share = (gesture.x - plot.getBoundingClientRect().left - LEFT) / width;
    zoom(now.apart && gesture.apart ? gesture.apart / now.apart : 1, -dx / width, share, gesture.range);
  });
  touch("touchend", (event) => {
    if (gesture?.kind === "tap" && event.cancelable) event.preventDefault(), pick(event.changedTouches[0], 12);
    gesture = null;
  });

  function show() {
    measure();
    const [traces, layout, config] = figure();
    // A phone that is turned, or a change of theme, keeps the range that was in view.
    if (plot.layout) layout.xaxis.range = [...plot.layout.xaxis.range];
    Plotly.newPlot(plot, traces, layout, config).then(() => {
      for (const name of ["plotly_afterplot", "plotly_relayout"]) plot.on(name, draw);
      plot.on("plotly_relayout", follow);
      draw();
    });
  }
  adoptSelected();
  show();
  for (const query of [phone, matchMedia("(prefers-color-scheme: dark)")]) query.addEventListener("change", show);
  on("reveal", () => {
    cursor = null;
    adoptSelected();
    fit(selection.span);
  });
  on("time", (time) => {
    if (time) return draw();
    followed = String([EARLIEST, LATEST]);
    Plotly.relayout(plot, whole());
  });
  for (const button of document.querySelectorAll("[data-stall]")) {
    button.addEventListener("click", () => {
      chooseStall(data.stalls[button.dataset.stall]);
      if (!byId("timeline").contains(button)) goTo(byId("timeline"), chart);
    });
  }
  const drawnCells = bands.flatMap((band) => band.slices.flat()).filter((cell) => cell.wall);
  stacks?.fillLegend(byId("legend"), new Set(drawnCells.map((cell) => cell.state)));
  plot.addEventListener("mousemove", (event) => point(event, event.buttons ? {} : under(event)));
  plot.addEventListener("mouseleave", () => (tip.hidden = true));
  addEventListener("scroll", () => (tip.hidden = true));
  // On a computer with a touch screen, a drag with the mouse ends in a click too.
  let pressed = null;
  plot.addEventListener("pointerdown", (event) => (pressed = event), { capture: true });
  plot.addEventListener("click", (event) => {
    const wasDragged = pressed && Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) > 5;
    if (!wasDragged) pick(event);
    chart.focus({ preventScroll: true, focusVisible: false });
  });
  byId("zoom-in").addEventListener("click", keys["+"]);
  byId("zoom-out").addEventListener("click", keys["-"]);
})();

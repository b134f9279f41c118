// Plotly draws the curves and the time axis, and handles zooming. The spans go on a canvas behind it:
// SVG would take seconds for tens of thousands of bars, and a canvas cannot take a name for markup.
(() => {
  const [chart, plot, canvas, tip, reset] = ["chart", "plot", "bars", "tip", "reset"].map(byId);
  const [RIGHT, TOP, BOTTOM, PANEL, TRACK_GAP] = [14, 8, 26, 96, 0.4];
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
  let LEFT, GAP, depth, spansHeight, inner;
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
    depth = Math.max(depth, 2);
    spansHeight = Math.min(depth * (phone.matches ? 24 : 19), phone.matches ? 440 : 560);
    inner = spansHeight + data.panels.length * (PANEL + GAP);
  }
  const whole = () => ({ "xaxis.range": [0, (data.duration || 1e-6) * 1.005], "yaxis.range": [depth, 0] });
  const panelTop = (index) => spansHeight + GAP + index * (PANEL + GAP);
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
        anchor: data.panels.length ? `y${data.panels.length + 1}` : "y",
        ticksuffix: " s",
        exponentformat: "none",
        tickangle: 0,
        nticks: phone.matches ? 4 : 8,
      },
      yaxis: { visible: false, range: [depth, 0], fixedrange: !crowded(), domain: [1 - spansHeight / inner, 1] },
    };
    const traces = [{ x: [], y: [] }];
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
          x0: data.step / 2,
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

  function draw() {
    const [ratio, scale] = [window.devicePixelRatio, scales()];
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
    drawLabels(pen, scale);
    const shown = [plot.layout.xaxis.range, plot.layout.yaxis.range];
    reset.disabled = String(shown) === String(Object.values(whole()));
  }

  // What the pointer is on: a bar, if any, and the lines of its tip. A finger needs more `slack` than a mouse.
  function under(event, slack = 3) {
    const box = plot.getBoundingClientRect();
    const [px, py, { x, y, line, width, time }] = [event.clientX - box.left, event.clientY - box.top, scales()];
    if (px < LEFT || px > LEFT + width || py < TOP) return {};
    if (py > TOP + spansHeight) {
      const values = data.panels.flatMap(({ title, unit, curves }) =>
        curves
          .map(({ name, values }) => [curves.length > 1 ? `${title}, ${name}` : title, values[Math.floor(time(px) / data.step)]])
          .filter(([, value]) => value != null)
          .map(([label, value]) => `${label}: ${+value.toPrecision(3)} ${unit}`),
      );
      return values.length ? { words: [`at ${duration(time(px))}`, ...values] } : {};
    }
    const mark = data.marks.find(([track, at]) => Math.hypot(x(at) - px, y(data.tracks[track].y) + 3 - py) < 6);
    if (mark) return { words: [...data.markTexts[mark[2]].split("\n"), `mark at ${duration(mark[1])}`] };
    const distance = (bar) => Math.max(x(bar.start) - px, px - x(bar.end), 0);
    const near = lines.find((each) => py >= y(each.y) && py < y(each.y) + line)?.bars.filter((bar) => distance(bar) <= slack) ?? [];
    // A failure that is drawn wider than it is lies over its neighbours, so it is what the reader points at.
    const tick = (bar) => bar.errors > 0 && x(bar.end) - x(bar.start) < 6;
    const [bar] = near.sort((a, b) => tick(b) - tick(a) || distance(a) - distance(b) || a.spans - b.spans);
    if (!bar) return {};
    const { title, facts, usage, attributes, error } = selection.describe(bar);
    const pairs = [...usage, ...(attributes ?? []).slice(0, 12)].map((pair) => pair.join(": "));
    return { bar, words: [title, facts, error.split("\n").at(-1), ...pairs].map((each) => clip(each, 160)) };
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
    const most = whole()["xaxis.range"][1];
    const rows = Math.min(depth, spansHeight / 19);
    const first = line && Math.max(0, Math.min(line.y - rows / 2, depth - rows));
    const vertical = line && crowded() ? { "yaxis.range": [first + rows, first] } : {};
    Plotly.relayout(plot, { "xaxis.range": to - from >= 1.2 * most ? [0, most] : [from, to], ...vertical });
  }

  function fit(span) {
    const margin = Math.max((span.end - span.start) * 0.05, 1e-8);
    view(span.start - margin, span.end + margin, span.line);
  }

  // Stretches the range by `factor` about the point at `share` of its width, and moves it by `shift` widths.
  function zoom(factor, shift = 0, share = 0.5, [from, to] = plot.layout.xaxis.range) {
    const most = whole()["xaxis.range"][1];
    const length = Math.min(most, Math.max((to - from) * factor, 1e-8));
    const start = Math.max(0, Math.min(from + (to - from) * share + length * (shift - share), most - length));
    view(start, start + length);
  }

  function adoptSelected() {
    const { span } = selection;
    if (!span || span.line) return;
    const same = (bar) => bar.start === span.start && bar.path === span.path && bar.track === span.track && bar.spans === 1;
    selection.select(bars.find(same) ?? { ...span, removed: true });
  }

  function choose(event, slack) {
    const found = under(event, slack);
    point(event, found.bar ? {} : found);
    if (found.bar) selection.select(found.bar), fit(found.bar);
  }

  function step(along, across) {
    const { span } = selection;
    let next = lines[0]?.bars[0];
    if (span?.line && along) next = span.line.bars[span.line.bars.indexOf(span) + along];
    else if (span?.line) {
      const distance = (bar) => Math.max(bar.start - span.start, span.start - bar.end, 0);
      next = lines[lines.indexOf(span.line) + across]?.bars.reduce((best, bar) => (distance(bar) < distance(best) ? bar : best));
    }
    if (!next) return;
    selection.select(next);
    const [from, to] = plot.layout.xaxis.range;
    const start = next.end < from || next.start > to ? next.start - (to - from) / 2 : from;
    view(start, start + to - from, next.line);
  }

  const keys = {
    ArrowLeft: (shift) => (shift ? zoom(1, -0.25) : step(-1, 0)),
    ArrowRight: (shift) => (shift ? zoom(1, 0.25) : step(1, 0)),
    ArrowUp: () => step(0, -1),
    ArrowDown: () => step(0, 1),
    Enter: () => selection.span && fit(selection.span),
    Escape: () => Plotly.relayout(plot, whole()),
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
    if (gesture?.kind === "tap" && event.cancelable) event.preventDefault(), choose(event.changedTouches[0], 12);
    gesture = null;
  });

  function show() {
    measure();
    Plotly.newPlot(plot, ...figure()).then(() => {
      for (const name of ["plotly_afterplot", "plotly_relayout"]) plot.on(name, draw);
      draw();
    });
  }
  adoptSelected();
  show();
  for (const query of [phone, matchMedia("(prefers-color-scheme: dark)")]) query.addEventListener("change", show);
  on("reveal", () => (adoptSelected(), fit(selection.span)));
  plot.addEventListener("mousemove", (event) => point(event, event.buttons ? {} : under(event)));
  plot.addEventListener("mouseleave", () => (tip.hidden = true));
  addEventListener("scroll", () => (tip.hidden = true));
  plot.addEventListener("click", (event) => (choose(event), chart.focus({ preventScroll: true })));
  reset.addEventListener("click", keys.Escape);
  byId("zoom-in").addEventListener("click", keys["+"]);
  byId("zoom-out").addEventListener("click", keys["-"]);
})();

// Plotly draws the curves and the time axis, and handles zooming. The spans go on a canvas behind it:
// SVG would take seconds for tens of thousands of bars, and a canvas cannot take a name for markup.
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const [plot, canvas, tip, reset] = ["plot", "bars", "tip", "reset"].map(byId);
  const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const [LEFT, RIGHT, TOP, BOTTOM, PANEL, GAP, TRACK_GAP] = [124, 14, 8, 26, 96, 22, 0.4];
  const [KILLED, OPEN] = [1, 2];

  // y counts lines from the top.
  const bars = [];
  let depth = 0;
  for (const track of data.tracks) {
    track.y = depth;
    for (const line of track.lines) {
      for (let at = 0; at < line.length; at += 8) {
        const [start, length, name, detail, color, spans, errors, fate] = line.slice(at, at + 8);
        const times = { start: start / 1e9, end: (start + length) / 1e9 };
        bars.push({ ...times, y: depth, track, name: data.names[name], detail, color, spans, errors, fate });
      }
      depth += 1;
    }
    depth += TRACK_GAP;
  }
  // What went wrong is drawn last, so that nothing hides it.
  bars.sort((a, b) => (a.fate === KILLED) - (b.fate === KILLED) || !!a.errors - !!b.errors);
  const spansHeight = Math.max(40, Math.min(depth * 19, 560));
  const crowded = spansHeight / depth < 14;
  const inner = spansHeight + data.panels.length * (PANEL + GAP);
  const whole = () => ({ "xaxis.range": [0, (data.duration || 1e-6) * 1.005], "yaxis.range": [depth, 0] });
  const panelTop = (index) => spansHeight + GAP + index * (PANEL + GAP);

  function duration(seconds) {
    if (seconds >= 3600) return `${Math.floor(seconds / 3600)}h ${Math.floor((seconds % 3600) / 60)}m`;
    const [scale, unit] = [[1, "s"], [1e3, "ms"], [1e6, "µs"]].find(([s]) => seconds * s >= 1) ?? [1e9, "ns"];
    return seconds ? `${+(seconds * scale).toPrecision(3)} ${unit}` : "0 s";
  }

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
      },
      yaxis: { visible: false, range: [depth, 0], fixedrange: !crowded, domain: [1 - spansHeight / inner, 1] },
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
      if (keep < 2) return;
      shown = `${text.slice(0, keep)}…`;
    }
    pen.fillText(shown, x, y);
  }

  function drawBars(pen, { x, y, width, line }) {
    const colors = Array.from({ length: 10 }, (_, index) => css(`c${index}`));
    const [bad, ink] = [css("bad"), css("bar-ink")];
    const height = line > 4 ? line - 1 : Math.max(line, 1);
    for (const bar of bars) {
      const [left, right, top] = [Math.max(LEFT, x(bar.start)), Math.min(LEFT + width, x(bar.end)), y(bar.y)];
      if (right < left || top + line < TOP || top > TOP + spansHeight) continue;
      const length = right - left > 3 && bar.spans === 1 ? right - left - 0.7 : Math.max(right - left, 0.7);
      const killed = bar.fate === KILLED;
      pen.globalAlpha = bar.fate === OPEN ? 0.55 : 1;
      pen.fillStyle = killed ? bad : colors[bar.color];
      pen.fillRect(left, top, killed ? Math.max(length, 2) : length, killed ? Math.max(height, 2) : height);
      pen.globalAlpha = 1;
      if (bar.errors && !killed) {
        pen.fillStyle = bad;
        pen.fillRect(left, top + height * 0.8, Math.max(length, 2), Math.max(height * 0.2, 1.5));
      }
      if (length > 26 && line >= 12) {
        const note = killed ? " (killed)" : bar.fate === OPEN ? " (open)" : bar.spans > 1 ? ` ×${bar.spans}` : "";
        pen.fillStyle = killed ? css("card") : ink;
        write(pen, bar.name + note, left + 4, top + height / 2 + 0.5, length - 7);
      }
    }
    pen.fillStyle = css("ink");
    for (const [track, time] of data.marks) {
      const [left, top] = [x(time), y(data.tracks[track].y)];
      if (left >= LEFT && left <= LEFT + width) pen.fill(new Path2D(`M${left - 4} ${top}h8l-4 7z`));
    }
  }

  function drawLabels(pen, { y, width, line }) {
    let free = TOP - 1;
    for (const track of data.tracks) {
      const [top, bottom] = [Math.max(TOP, y(track.y)), y(track.y + track.lines.length)];
      if (bottom <= TOP || top >= TOP + spansHeight || top < free) continue;
      pen.fillStyle = css("faint");
      write(pen, track.label, 0, top + Math.min(line, 19) / 2, LEFT - 10);
      pen.fillStyle = css("edge");
      if (top > TOP && line >= 12) pen.fillRect(0, top - (TRACK_GAP * line) / 2 - 1, LEFT + width, 1);
      free = top + 13;
    }
    data.panels.forEach((panel, index) => {
      const top = TOP + panelTop(index);
      pen.fillStyle = css("ink");
      pen.fillText(panel.title, 0, top + 8);
      pen.fillStyle = css("faint");
      pen.fillText(panel.unit, 0, top + 23);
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
        const right = LEFT + width - (level.limit ? 0 : 190);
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

  // What the pointer is on: a bar, if any, and the lines of its tip.
  function under(event) {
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
      return values.length ? { lines: [`at ${duration(time(px))}`, ...values] } : {};
    }
    const mark = data.marks.find(([track, at]) => Math.hypot(x(at) - px, y(data.tracks[track].y) + 3 - py) < 6);
    if (mark) return { lines: [...data.markTexts[mark[2]].split("\n"), `mark at ${duration(mark[1])}`] };
    const near = (slack) => (bar) =>
      py >= y(bar.y) && py < y(bar.y) + line && px >= x(bar.start) - slack && px <= x(bar.end) + slack;
    const bar = bars.findLast(near(0)) ?? bars.findLast(near(2));
    if (!bar) return {};
    const single = bar.spans === 1;
    const fate = ["", "killed", "open"][bar.fate] || (!bar.errors ? "" : single ? "failed" : `${bar.errors} failed`);
    const facts = [duration(bar.end - bar.start), `from ${duration(bar.start)}`, bar.track.label, fate];
    const title = single ? bar.name : `${bar.spans.toLocaleString("en")} spans, the longest ${bar.name}`;
    return { bar, lines: [title, facts.filter(Boolean).join(" · "), data.details[bar.detail]] };
  }

  function point(event) {
    const { lines } = event.buttons ? {} : under(event);
    tip.hidden = !lines;
    if (!lines) return;
    const title = Object.assign(document.createElement("b"), { textContent: lines[0] });
    tip.replaceChildren(title, lines.slice(1).filter(Boolean).join("\n"));
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
    tip.style.top = `${below ? event.clientY + 18 : Math.max(0, event.clientY - tip.offsetHeight - 8)}px`;
  }

  function fit(event) {
    const { bar } = under(event);
    if (!bar) return;
    const margin = Math.max((bar.end - bar.start) * 0.05, 1e-8);
    Plotly.relayout(plot, { "xaxis.range": [bar.start - margin, bar.end + margin] });
  }

  const show = () =>
    Plotly.newPlot(plot, ...figure()).then(() => {
      for (const name of ["plotly_afterplot", "plotly_relayout"]) plot.on(name, draw);
      draw();
    });
  show();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
  plot.addEventListener("mousemove", point);
  plot.addEventListener("mouseleave", () => (tip.hidden = true));
  plot.addEventListener("click", fit);
  reset.addEventListener("click", () => Plotly.relayout(plot, whole()));
})();

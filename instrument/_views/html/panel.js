// The panel beside the timeline. It keeps all that is known of the selected span, and the stacks of the chosen time.
const selection = (() => {
  const pairs = (numbers) => numbers.flatMap((key, at) => (at % 2 ? [] : [[data.texts[key], data.texts[numbers[at + 1]]]]));
  const terms = (rows) => make("dl", "", ...rows.flatMap(([key, value]) => [make("dt", "", key), make("dd", "", value)]));
  const part = (title, ...content) => [make("h3", "", title), ...content];
  const copyable = (text) => [
    Object.assign(make("pre", "", text), { tabIndex: 0 }),
    make("div", "controls", make("button", "copy", "Copy")),
  ];
  const panel = byId("panel");
  const state = { span: null, describe, select, keepInView };

  function describe(span) {
    const single = span.spans === 1;
    const [thread, usage = [], attributes, error, lines = []] = data.details[span.detail] ?? [];
    const fate = ["", "killed", "open"][span.fate] || (!span.errors ? "" : single ? "failed" : `${span.errors} failed`);
    const facts = [duration(span.end - span.start), `from ${duration(span.start)}`, span.track?.label, thread && data.texts[thread], fate];
    return {
      title: single ? span.name : `${span.spans.toLocaleString("en")} spans, the longest ${span.name}`,
      facts: facts.filter(Boolean).join(" · "),
      usage: pairs(usage),
      attributes: attributes && pairs(attributes),
      error: error === undefined ? "" : data.texts[error],
      lines,
    };
  }

  function functions(span, own) {
    const ofPath = span.path && data.lines.ofPath[span.path];
    if (span.path === data.jobPath || (!own.length && !ofPath?.length)) return [];
    const button = make("button", "", "Flame graph of this path");
    button.dataset.path = span.path;
    return part(
      "Hottest lines",
      make("p", "hint", own.length ? "On its thread, during this call" : "Over all calls of this path"),
      lineTable.compact(own.length ? own : ofPath.slice(0, 5)),
      ofPath ? make("div", "controls", button) : "",
    );
  }

  function ofSpan(span) {
    const { title, facts, usage, attributes, error, lines } = describe(span);
    const above = namesOf(span.path).slice(0, -1);
    const missing = span.spans > 1 ? "These spans share a bar." : "Its attributes are not in this page.";
    const element = make(
      "div",
      "",
      make("h3", "title", title || '""'),
      above.length ? make("p", "hint", `in ${above.join("/")}`) : "",
      make("p", span.errors ? "bad" : "", facts),
      span.removed ? make("p", "hint", "It has no bar: the size cap left only this record of it.") : "",
      ...(error ? part(span.errors ? "Error" : "Status", ...copyable(error)) : []),
      ...(attributes?.length ? part("Attributes", terms(attributes)) : []),
      attributes ? "" : make("p", "hint", `${missing} To list single calls: instrument spans`),
      ...(usage.length ? part("Usage", terms(usage)) : []),
      ...functions(span, lines),
    );
    return { element, brief: `${clip(title, 60)} · ${facts}` };
  }

  function ofTime(time) {
    const { parts, brief } = describeTime(time);
    const element = make(
      "div",
      "stacks",
      make("h3", "when", time.title),
      time.stall && make("p", "stall", make("b", "", time.stall.words[0]), time.stall.words.slice(1).map((line) => `\n${line}`).join("")),
      time.values && make("p", "hint", time.values.join(" · ")),
      ...parts,
    );
    return { element, brief: `${time.title} · ${brief}` };
  }

  // The first part is the answer to what the reader has just done.
  function parts(time) {
    const invitation = stacks && { element: make("div", "hint", "Choose a moment or a range to see its stacks."), brief: "" };
    if (!time) return [state.span && ofSpan(state.span), invitation].filter(Boolean);
    if (!time.span) return [ofTime(time)];
    if (!stacks) return [ofSpan(time.span)];
    return time.from < time.to ? [ofSpan(time.span), ofTime(time)] : [ofTime(time), ofSpan(time.span)];
  }

  const lower = make("button", "", "Hide");
  lower.addEventListener("click", () => panel.classList.remove("raised"));

  function show(time) {
    const shown = parts(time);
    byId("selected").textContent = shown[0]?.brief ?? "";
    panel.replaceChildren(make("div", "controls", lower), ...shown.map((part) => part.element));
    panel.classList.toggle("raised", Boolean(time));
    panel.scrollTop = 0;
  }

  function select(span) {
    state.span = span;
    show(null);
  }

  // The panel's start must be on the screen. Where it rises over the timeline, it must not cover the tap at height `y`.
  function keepInView(y) {
    const { top, left } = panel.getBoundingClientRect();
    const isOver = left < byId("chart").getBoundingClientRect().right;
    if (isOver && y > top - 30) scrollBy(0, y - top + 60);
    else if (top < 0) scrollBy(0, top - 8);
  }

  const listed = (number) => spanOf(data.calls[number], data.tracks[data.calls[number].at(-1)]);
  on("call", (number) => {
    select(listed(number));
    goTo(byId("timeline"), byId("chart"));
    emit("reveal");
  });
  // With no stacks there is no flame graph to show a path in, so its longest call stands for it.
  on("path", (path) => {
    if (stacks) return;
    const own = data.calls.map((_, number) => number).filter((number) => data.calls[number][2] === path);
    if (own.length) emit("call", own.sort((a, b) => data.calls[b][1] - data.calls[a][1])[0]);
  });
  on("time", show);
  select(data.calls.length ? listed(0) : null);
  return state;
})();

// The panel beside the timeline, which keeps all that is known of the selected span.
const selection = (() => {
  const pairs = (numbers) => numbers.flatMap((key, at) => (at % 2 ? [] : [[data.texts[key], data.texts[numbers[at + 1]]]]));
  const terms = (rows) => make("dl", "", ...rows.flatMap(([key, value]) => [make("dt", "", key), make("dd", "", value)]));
  const part = (title, ...content) => [make("h3", "", title), ...content];
  const copyable = (text) => [
    Object.assign(make("pre", "", text), { tabIndex: 0 }),
    make("div", "controls", make("button", "copy", "Copy")),
  ];
  const state = { span: null, describe, select };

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
    const ofPath = span.path && data.flame?.lines[data.flame.linesOf[span.path]]?.[0];
    if (!own.length && !ofPath?.length) return [];
    const button = make("button", "", "Flame graph of this path");
    button.dataset.path = span.path;
    return part(
      "Hottest lines",
      make("p", "hint", own.length ? "On its thread, during this call" : "Over all calls of this path"),
      linesList(own.length ? own : ofPath.slice(0, 5)),
      ofPath ? make("div", "controls", button) : "",
    );
  }

  function select(span) {
    state.span = span;
    const { title, facts, usage, attributes, error, lines } = describe(span);
    const above = namesOf(span.path).slice(0, -1);
    const missing = span.spans > 1 ? "These spans share a bar." : "Its attributes are not in this page.";
    byId("selected").textContent = `${clip(title, 60)} · ${facts}`;
    byId("panel").replaceChildren(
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
    byId("panel").scrollTop = 0;
  }

  const listed = (number) => spanOf(data.calls[number], data.tracks[data.calls[number].at(-1)]);
  on("call", (number) => {
    select(listed(number));
    goTo(byId("timeline"), byId("chart"));
    emit("reveal");
  });
  // With no stacks there is no flame graph to show a path in, so its longest call stands for it.
  on("path", (path) => {
    if (data.flame) return;
    const own = data.calls.map((_, number) => number).filter((number) => data.calls[number][2] === path);
    if (own.length) emit("call", own.sort((a, b) => data.calls[b][1] - data.calls[a][1])[0]);
  });
  if (data.calls.length) select(listed(0));
  return state;
})();

// What the timeline's panel says of a moment or a range: where each thread was, in which state, and what it waited on.
const describeTime = (() => {
  const [FIRST_GROUPS, MOST_GROUPS, MOST_NAMES, MOST_FRAMES, LEAST_STATE] = [6, 60, 4, 60, 0.1];

  const listed = (names, most) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");

  function stackOf(cells) {
    const [[{ box }]] = stacks.ranked(cells, "box");
    const frames = stacks.framesOf(box);
    const items = frames.slice(0, MOST_FRAMES).map(({ label, kind }) => make("li", kind === stacks.OWN ? "own" : "", label));
    if (frames.length > MOST_FRAMES) items.push(make("li", "", `… and ${frames.length - MOST_FRAMES} callers`));
    return make("details", "", make("summary", "", "Stack, innermost first"), make("ol", "frames", ...items));
  }

  // The threads at one line, or one program.
  function group(cells, time, isFirst) {
    const wall = stacks.sum(cells, "wall");
    const notable = stacks.ranked(cells, "words").filter(([, seconds], at) => !at || seconds >= LEAST_STATE * wall);
    const states = notable.map(([{ state, words }, seconds]) => {
      const part = notable.length > 1 ? `, ${percent(seconds / wall)}` : "";
      return make("p", "why", stacks.swatch(state), make("b", "", state), ` ${words}${part}`);
    });
    const place = cells[0].line === stacks.NO_LINE ? null : stacks.placeOf(cells);
    const source = place && lineTable.source(place);
    const share = stacks.sum(cells, "clock") / (time.duration || 1);
    const who = listed(stacks.ranked(cells, "band").map(([{ band }]) => band.label), MOST_NAMES);
    return make(
      "li",
      "",
      make("p", "place", make("span", "", place === null ? "other stacks" : lineTable.label(place)), share >= 0.005 && make("span", "", percent(share))),
      source && make("code", "source", source),
      ...states,
      make("p", "hint", who),
      Object.assign(stackOf(cells), { open: isFirst }),
    );
  }

  // The band that was pointed at comes first, and then whoever held the run up.
  function groupsOf(time) {
    const cells = time.cells.filter((cell) => cell.wall > 0);
    const figures = (found) => {
      const pointedAt = found.filter((cell) => cell.band === time.band);
      return [stacks.sum(pointedAt, "wall"), ...["clock", "time", "wall"].map((figure) => stacks.sum(found, figure))];
    };
    const weighed = stacks.groups(cells, (cell) => cell.line).map((found) => ({ found, figures: figures(found) }));
    // Stacks that were added up to keep the page small have no line, and say least.
    const hasNoLine = ({ found }) => Number(found[0].line === stacks.NO_LINE);
    weighed.sort((a, b) => b.figures.map((figure, at) => figure - a.figures[at]).find(Boolean) ?? 0);
    return weighed.sort((a, b) => hasNoLine(a) - hasNoLine(b)).map(({ found }) => found);
  }

  function whyNone({ to }) {
    if (!stacks) return "This run has no stacks.";
    const isGone = data.stacks.isCut && to < (data.stacks.sampled?.[0] ?? Infinity);
    return isGone ? "The size cap has removed the stacks of this time." : "No stack was sampled at this time.";
  }

  // Gives the elements, and one sentence for a screen reader.
  return (time) => {
    const found = stacks ? groupsOf(time) : [];
    if (!found.length) return { parts: [make("p", "hint", whyNone(time))], brief: whyNone(time) };
    const list = make("ol", "threads", ...found.slice(0, FIRST_GROUPS).map((cells, at) => group(cells, time, !at)));
    const rest = found.slice(FIRST_GROUPS, MOST_GROUPS);
    const more = make("button", "", `Show ${rest.length} more`);
    more.addEventListener("click", () => {
      list.append(...rest.map((cells) => group(cells, time, false)));
      more.remove();
    });
    const brief = [".place span", ".why", ".hint"].map((part) => list.querySelector(part).textContent).join(" · ");
    return { parts: [list, rest.length ? make("div", "controls", more) : ""], brief };
  };
})();

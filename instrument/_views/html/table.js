// A heading sorts its table one way, then the other, and then brings the first order back. Figures begin with the
// largest, and text with A. Rows that have no value stay at the end.
for (const table of document.querySelectorAll("table.sortable")) {
  const [body, headings] = [table.tBodies[0], [...table.tHead.rows[0].cells]];
  const original = [...body.rows];
  const alphabet = new Intl.Collator(undefined, { numeric: true });

  function sort(heading, direction) {
    for (const other of headings) other.ariaSort = other === heading ? direction : null;
    table.classList.toggle("sorted", direction !== null);
    if (direction === null) return body.replaceChildren(...original);
    const isText = "text" in heading.dataset;
    const keyOf = (cell) => (isText ? (cell.querySelector(".name") ?? cell).textContent : cell.dataset.v);
    const keys = new Map(original.map((row) => [row, keyOf(row.cells[heading.cellIndex])]));
    const compare = isText ? alphabet.compare : (a, b) => a - b;
    const sign = direction === "ascending" ? 1 : -1;
    const known = original.filter((row) => keys.get(row)).sort((a, b) => sign * compare(keys.get(a), keys.get(b)));
    body.replaceChildren(...known, ...original.filter((row) => !keys.get(row)));
  }

  for (const heading of headings) {
    const steps = "text" in heading.dataset ? ["ascending", "descending", null] : ["descending", "ascending", null];
    heading.addEventListener("click", () => sort(heading, steps[(steps.indexOf(heading.ariaSort) + 1) % steps.length]));
  }
  const unsort = document.querySelector(`[data-unsort="${table.id}"]`);
  unsort?.addEventListener("click", () => sort(null, null));
}

for (const button of document.querySelectorAll("#spans [data-path]")) {
  button.title = namesOf(+button.dataset.path).slice(-12).join("/");
}

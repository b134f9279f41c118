// A heading sorts from the largest, then from the smallest. "span" brings the tree back.
(() => {
  const table = byId("spans");
  const [body, headings] = [table.tBodies[0], [...table.tHead.rows[0].cells]];
  const tree = [...body.rows];
  for (const row of tree) {
    const names = namesOf(+row.querySelector("[data-path]").dataset.path);
    row.cells[0].title = names.slice(-12).join("/");
    if (names.length > 1) row.cells[0].append(make("small", "", `in ${clip(names.at(-2), 30)}`));
  }
  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "descending" ? 1 : -1;
      for (const other of headings) other.removeAttribute("aria-sort");
      table.classList.toggle("sorted", column > 0);
      if (column === 0) return body.replaceChildren(...tree);
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const value = (row) => row.cells[column].dataset.v;
      const known = tree.filter((row) => value(row) !== undefined).sort((a, b) => sign * (value(a) - value(b)));
      body.replaceChildren(...known, ...tree.filter((row) => value(row) === undefined));
    }),
  );
})();

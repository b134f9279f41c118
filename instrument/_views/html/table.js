// A heading sorts from the largest, then from the smallest. "span" brings the tree back.
(() => {
  const table = document.getElementById("spans");
  const [body, headings] = [table.tBodies[0], [...table.tHead.rows[0].cells]];
  const tree = [...body.rows];
  const path = [];
  for (const row of tree) {
    path.length = row.dataset.depth - 1;
    const parent = Object.assign(document.createElement("small"), { textContent: path.length ? `in ${path.at(-1)}` : "" });
    path.push(row.querySelector(".name").textContent);
    row.cells[0].title = path.slice(-12).join(" › ");
    row.cells[0].append(parent);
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

// A document's page: its grids, and the buttons that copy code.

/** Show or hide, under a case's row, what each column has to say of the case. */
function toggleNotes(rowElement, columns, row) {
  if (rowElement.nextElementSibling?.matches(".notes")) return rowElement.nextElementSibling.remove();
  const notes = row.cells.map((cell, index) => {
    if (!cell) return null;
    const title = make("p", make("b", columns[index]), " ", make(`span.badge.${cell.level}`, cell.text));
    return make("div", title, cell.note && folded(make("div.text", cell.note)));
  });
  rowElement.after(make("tr.notes", make("td", { colspan: columns.length + 1 }, make("div", notes))));
}

function searchableGrid(grid) {
  const columns = grid.headings.slice(1);
  const rows = [...grid.rows, ...grid.unchanged_rows].map(([name, ...cells]) => ({
    name,
    cells: cells.map((cell) => (cell === "-" ? null : cell)),
  }));
  function rowOf(row) {
    const onclick = (event) => toggleNotes(event.target.closest("tr"), columns, row);
    const labelled = (cell, index) =>
      cell && { ...cell, tone: cell.level, onclick, label: `${row.name}, ${columns[index]}: ${cell.text}` };
    return { name: row.name, cells: row.cells.map(labelled) };
  }
  const textOf = (row) => [row.name, ...row.cells.flatMap((cell) => [cell?.text, cell?.note])].join("\n").toLowerCase();
  const search = make("input", { type: "search", placeholder: "Search cases", "aria-label": "Search cases" });
  const holder = make("div");
  search.oninput = () => {
    const words = wordsOf(search.value);
    const found = rows.filter((row) => words.every((word) => textOf(row).includes(word)));
    holder.replaceChildren(
      found.length ? drawGrid(columns, found, rowOf, { words }) : make("p.empty", "No case matches."),
    );
  };
  search.oninput();
  return make("div", make("div.filters", search), holder);
}

for (const data of document.querySelectorAll(".grid-data")) data.after(searchableGrid(JSON.parse(data.textContent)));
for (const code of document.querySelectorAll("pre.paste")) code.replaceWith(toPaste(code.textContent.trimEnd()));

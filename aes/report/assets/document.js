// A document's page: its search, its grids, and the buttons that copy code.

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

const hasAll = (text, words) => words.every((word) => text.toLowerCase().includes(word));

/** Each kind of list gives its `element`, its `size`, and `show(words)`, which returns how many items it found. */
function searchableGrid(data) {
  const grid = JSON.parse(data.textContent);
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
  const textOf = (row) => [row.name, ...row.cells.flatMap((cell) => [cell?.text, cell?.note])].join("\n");
  const element = make("div");
  const hasNotes = rows.some((row) => row.cells.some((cell) => cell?.note));
  data.replaceWith(make("div", hasNotes && make("p.quiet.hint", "Click a result to see what is behind it."), element));
  function show(words) {
    const found = rows.filter((row) => hasAll(textOf(row), words));
    const headings = columns.map((name) => ({ name }));
    element.replaceChildren(drawGrid(headings, found, rowOf, { words, first: 2 * SHORT_LIST }));
    return found.length;
  }
  return { element, size: rows.length, show };
}

/** A list, or the body of a table. */
function searchableList(element) {
  const items = [...element.children];
  function draw(item, words) {
    const copy = putInReadingOrder(item.cloneNode(true));
    for (const cell of copy.querySelectorAll("td")) cell.append(folded(make("div", [...cell.childNodes])));
    return highlight(copy, words);
  }
  let more = null;
  function show(words) {
    const found = items.filter((item) => hasAll(item.textContent, words));
    more?.remove();
    more = paged(element, found, (item) => draw(item, words), element.matches("ul") ? SHORT_LIST : PAGE_SIZE);
    (element.closest(".scrolls") ?? element).after(more);
    return found.length;
  }
  return { element, size: items.length, show };
}

/** Leave the items that have every word, and the cards that hold one or have the words themselves. */
function search() {
  const words = wordsOf(byId("search").value);
  const withMatches = lists.filter((list) => list.show(words)).map((list) => list.element.closest(".card"));
  const cards = [...document.querySelectorAll(".prose")];
  for (const card of cards) card.hidden = !withMatches.includes(card) && !hasAll(card.textContent, words);
  byId("nothing").hidden = !words.length || cards.some((card) => !card.hidden);
}

for (const code of document.querySelectorAll("pre.paste")) code.replaceWith(toPaste(code.textContent.trimEnd()));
for (const lines of document.querySelectorAll("pre.lines")) lines.replaceWith(markedDiff(lines.textContent));
document.querySelectorAll("h1, .prose > :is(h2, p)").forEach(putInReadingOrder);
const lists = [
  ...[...document.querySelectorAll(".prose :is(ul, tbody)")].map(searchableList),
  ...[...document.querySelectorAll(".grid-data")].map(searchableGrid),
];
byId("search").value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
byId("filters").hidden = !byId("search").value && lists.every((list) => list.size <= SHORT_LIST);
byId("search").oninput = ({ target }) => {
  history.replaceState(null, "", `#${new URLSearchParams({ q: target.value })}`);
  search();
};
search();

// Cases against columns: recent runs in a run's report, and variants in a comparison.

const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

/**
 * A column has a `name`, and may have a `note` to stand below that and a `title` that says it in full.
 * `rowOf(item)` gives `{name, cells}`. A cell is null, or has a `text`, a `tone`, a `label` that says it in full,
 * and an `href` or an `onclick`. The grid is one stop for the Tab key, and the arrow keys move inside it.
 */
function drawGrid(columns, items, rowOf, { compact = false, words = [], first = PAGE_SIZE } = {}) {
  function drawRow(item) {
    const { name, cells } = rowOf(item);
    const heading = make("th", { scope: "row" }, highlight(make("bdi", name), words));
    return make(
      "tr",
      heading,
      cells.map((cell) => make("td", cell && drawCell(cell))),
    );
  }
  const headings = columns.map(({ name, note, title = name }) =>
    make("th", { scope: "col", title }, make("div", make("span", name), note && make("small", note))),
  );
  const body = make("tbody");
  const more = paged(body, items, drawRow, first);
  const head = make("thead", make("tr", make("th", { scope: "col" }, "Case"), headings));
  const table = make(`table.grid${compact ? ".compact" : ""}`, head, body);
  table.querySelector(".cell")?.setAttribute("tabindex", 0);
  table.onkeydown = moveInGrid;
  table.addEventListener("focusin", ({ target }) => {
    if (!target.matches(".cell")) return;
    table.querySelector(".cell[tabindex='0']").tabIndex = -1;
    target.tabIndex = 0;
  });
  return make("div", make("div.scrolls", table), more);
}

function drawCell({ text, tone, label, href, onclick }) {
  const attributes = { "aria-label": label, title: label, tabindex: -1 };
  if (href) return make(`a.cell.${tone}`, { href }, attributes, text);
  return button(`.cell.${tone}`, onclick, attributes, text);
}

function moveInGrid(event) {
  if (!ARROWS[event.key] || event.altKey || !event.target.matches(".cell")) return;
  event.preventDefault();
  const [down, right] = ARROWS[event.key];
  const rows = event.currentTarget.rows;
  let row = event.target.closest("tr").rowIndex + down;
  let column = event.target.closest("td").cellIndex + right;
  for (; rows[row] && column > 0 && column < rows[0].cells.length; row += down, column += right) {
    const next = rows[row].cells[column]?.querySelector(".cell");
    if (next) return next.focus();
  }
}

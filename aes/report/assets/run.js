// Showing what the address names, and the keyboard.

const TITLE = document.title;
const FIRST_NOTICES = 3;
const ROWS = "#rows :is(.row, tbody > tr)";
let shownCase = "";
/**
 * Where the reader was in the overview: its `address`, how many rows were `drawn`, how far it was scrolled, and the
 * link that was `followed`. Each entry of the browser's history holds one, so that Back and a reload find it.
 */
let place = null;

const findingsEnd = () => byId("below-findings").getBoundingClientRect().top;

function notePlace(link) {
  if (shownCase || readAddress().case) return;
  place = {
    address: addressWith({}),
    drawn: document.querySelectorAll(ROWS).length,
    // This and not `scrollY`, as the findings may be shorter after a reload.
    findingsEnd: scrollY ? findingsEnd() : null,
    sideways: byId("rows").querySelector(".scrolls")?.scrollLeft,
    followed: link && { hash: link.hash, within: link.closest("#findings") ? "#findings" : "#rows" },
  };
  history.replaceState(place, "");
}

/** Change the address, and so the view. Typing replaces the address, so that Back does not undo a letter. */
function go(changes, { replace = false } = {}) {
  place = null;
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  show();
}

function show() {
  const address = readAddress();
  const selection = select(address);
  const focusedId = document.activeElement?.id;
  const lastCase = shownCase;
  shownCase = address.case ?? "";
  place = history.state ?? place;
  document.title = shownCase ? `${spelled(shownCase)} · ${TITLE}` : TITLE;
  byId("overview").hidden = Boolean(shownCase);
  byId("case").hidden = !shownCase;
  byId("case").replaceChildren(...(shownCase ? drawCase(address, selection.listed).filter(Boolean) : []));
  if (shownCase) showCase(address, shownCase !== lastCase);
  else showOverview(address, selection, lastCase);
  if (shownCase === lastCase && focusedId) byId(focusedId)?.focus({ preventScroll: true });
}

function showCase(address, isAnother) {
  history.replaceState(place, "");
  const news = revealFirstNews(byId("case"));
  if (!isAnother) return;
  scrollTo(0, 0);
  byId("case").querySelector("h1").focus();
  const isOutOfSight = news?.getBoundingClientRect().top > innerHeight - 80;
  if (isOutOfSight && !address.run) news.scrollIntoView({ block: "center" });
}

/** Draw the overview as it was left. A reader who went on to another case comes back to that one's row. */
function showOverview(address, selection, lastCase) {
  const kept = place?.address === addressWith({}) ? place : null;
  const followed = kept?.followed && caseOf(kept.followed) === lastCase ? kept.followed : null;
  const lastRow = followed ? -1 : selection.listed.findIndex((item) => item.name === lastCase);
  drawOverview(address, selection, Math.max(PAGE_SIZE, kept?.drawn ?? 0, lastRow + 1));
  if (kept) {
    scrollTo(0, kept.findingsEnd === null ? 0 : scrollY + findingsEnd() - kept.findingsEnd);
    byId("rows").querySelector(".scrolls")?.scrollTo(kept.sideways, 0);
  }
  const row = document.querySelectorAll(ROWS)[lastRow];
  (row?.querySelector("td:last-child .cell") ?? row)?.focus();
  const links = followed ? [...document.querySelectorAll(`${followed.within} a`)] : [];
  links.find((link) => link.hash === followed.hash)?.focus({ preventScroll: true });
}

const caseOf = (link) => new URLSearchParams(link.hash.slice(1)).get("case");

/** A link in the findings names only its case, and gets the search and the filters as it is followed. */
function onClick({ target }) {
  const link = target.closest("#overview a");
  if (link?.closest("#findings")) link.href = addressWith({ case: caseOf(link) });
  notePlace(link);
}

/** With no row in focus, start at the first that is in sight. */
function moveInList(step) {
  const rows = [...document.querySelectorAll(".row")];
  const at = rows.indexOf(document.activeElement);
  const next = at < 0 ? rows.find((row) => row.getBoundingClientRect().top >= 0) : rows[at + step];
  if (next) next.focus();
  else if (step < 0) byId("search").focus();
  else document.querySelector("#rows .more:not([hidden])")?.click();
}

function drawNotice(notice) {
  notice.querySelectorAll(":scope > p").forEach(putInReadingOrder);
  for (const lines of notice.querySelectorAll(".lines")) lines.replaceWith(folded(markedDiff(lines.textContent)));
  for (const names of notice.querySelectorAll(".names > span")) shorten(names, SHORT_LIST);
  return notice;
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isInList = event.target.matches(".row, #search");
  const isTyping = event.target.matches("#search, select");
  const actions = {
    Escape: shownCase && (() => byId("back").click()),
    ArrowDown: isInList && (() => moveInList(1)),
    ArrowUp: isInList && (() => moveInList(-1)),
    j: !isTyping && (() => (shownCase ? byId("next")?.click() : moveInList(1))),
    k: !isTyping && (() => (shownCase ? byId("previous")?.click() : moveInList(-1))),
    "/": !isTyping && focusSearch,
  };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
}

function focusSearch() {
  if (byId("search").offsetParent === null) go({ ...CLOSED, view: "" });
  byId("search").focus();
  byId("search").select();
}

history.scrollRestoration = "manual";
byId("search").oninput = (event) => go({ q: event.target.value }, { replace: true });
byId("group").onchange = (event) => go({ group: event.target.value });
addEventListener("hashchange", show);
addEventListener("keydown", onKey);
addEventListener("click", onClick);
addEventListener("beforeunload", () => notePlace(null));
document.querySelectorAll("#charts figure").forEach(enliven);
for (const remedy of document.querySelectorAll(".remedy")) remedy.replaceWith(drawRemedy(remedy.textContent));
for (const notices of document.querySelectorAll(".notices")) {
  // A remedy for them all, such as recording again, is to be followed only by one who has seen them.
  shorten(notices, notices.matches(".remedy + *") ? SHORT_LIST : FIRST_NOTICES, drawNotice);
}
for (const groups of document.querySelectorAll(".groups tbody")) shorten(groups, PAGE_SIZE);
show();
// The first search would otherwise have to gather every case's texts.
setTimeout(() => cases.forEach(textsOf), 100);

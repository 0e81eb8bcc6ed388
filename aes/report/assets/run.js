// Showing what the address names, and the keyboard.

const TITLE = document.title;
let shownCase = "";
let overviewScroll = 0;

/** Change the address, and so the view. Typing replaces the address, so that Back does not undo a letter. */
function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  show();
}

function show() {
  const address = readAddress();
  const selection = select(address);
  const focusedId = document.activeElement?.id;
  const lastCase = shownCase;
  shownCase = address.case ?? "";
  if (shownCase && !lastCase) overviewScroll = scrollY;
  document.title = shownCase ? `${spelled(shownCase)} · ${TITLE}` : TITLE;
  byId("overview").hidden = Boolean(shownCase);
  byId("case").hidden = !shownCase;
  byId("case").replaceChildren(...(shownCase ? drawCase(address, selection.listed).filter(Boolean) : []));
  if (!shownCase) drawOverview(address, selection, lastCase);
  const news = revealFirstNews(byId("case"));
  if (shownCase === lastCase) {
    if (focusedId) byId(focusedId)?.focus({ preventScroll: true });
  } else if (shownCase) {
    scrollTo(0, 0);
    byId("case").querySelector("h1").focus();
    const isOutOfSight = news?.getBoundingClientRect().top > innerHeight - 80;
    if (isOutOfSight && !address.run) news.scrollIntoView({ block: "center" });
  } else {
    scrollTo(0, overviewScroll);
    const name = [...byId("rows").querySelectorAll("bdi")].find((each) => each.textContent === spelled(lastCase));
    (name?.closest(".row") ?? name?.closest("tr").querySelector("td:last-child .cell"))?.focus();
  }
}

function moveInList(step) {
  const rows = [...document.querySelectorAll(".row")];
  const next = rows[rows.indexOf(document.activeElement) + step];
  (next ?? (step < 0 ? byId("search") : document.querySelector(".more")))?.focus();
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
document.querySelectorAll("#charts figure").forEach(enliven);
for (const lines of document.querySelectorAll("#findings .lines"))
  lines.replaceWith(folded(markedDiff(lines.textContent)));
for (const node of [...document.querySelectorAll("#findings p")].flatMap(textNodesOf)) {
  node.replaceWith(...withQuotesIsolated(node.data));
}
for (const remedy of document.querySelectorAll(".remedy")) {
  const [, sentence, command] = remedy.textContent.match(/^(.*?:) (.*)$/s) ?? [];
  if (command) remedy.replaceWith(make("p", sentence), toPaste(command));
}
show();
// The first search would otherwise have to gather every case's texts.
setTimeout(() => cases.forEach(textsOf), 100);

// Building blocks. Whatever a user or an agent wrote reaches the page as a text node, and never as markup.

const PAGE_SIZE = 50;
const FOLD_LINES = 14;
const FOLD_CHARACTERS = 1500;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A text with its control characters spelled out, as every format of the report has them. */
function spelled(text) {
  return text.replaceAll("\r\n", "\n").replace(CONTROLS, (control) => {
    const code = control.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** Right-to-left words in quotes, as in a reason or in JSON, keep their punctuation whatever stands around them. */
function withQuotesIsolated(text) {
  if (!RIGHT_TO_LEFT.test(text)) return [text];
  const pieces = text.split(/"([^"\\\n]*(?:\\.[^"\\\n]*)*)"/);
  const isolated = (quote) => Object.assign(document.createElement("bdi"), { textContent: quote });
  return pieces.flatMap((piece, index) => (index % 2 ? ['"', isolated(piece), '"'] : [piece]));
}

function textNodesOf(element) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  return nodes;
}

/** `make("a.name", {href}, "text", [more])`. An object holds attributes. What is false or empty is left out. */
function make(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  for (const content of contents.flat(Infinity).filter(Boolean)) {
    if (typeof content === "string") element.append(...withQuotesIsolated(spelled(content)));
    else if (content instanceof Node) element.append(content);
    else Object.entries(content).forEach(([name, value]) => element.setAttribute(name, value));
  }
  return element;
}

function button(selector, onclick, ...contents) {
  return Object.assign(make(`button${selector}`, { type: "button" }, contents), { onclick });
}

/** A long text is cut to a few lines, with a button that shows the rest. All of it is in the page. */
function folded(element) {
  const text = element.textContent;
  const lines = Math.max(text.split("\n").length, element.querySelectorAll(":scope > .line").length);
  if (lines <= FOLD_LINES && text.length <= FOLD_CHARACTERS) return element;
  const label = `Show all ${lines > FOLD_LINES ? count(lines, "line") : count(text.length, "character")}`;
  const toggle = button(".link.unfold", flip, { "aria-expanded": false }, label);
  const fold = make("div.fold.closed", element, toggle);
  function flip() {
    const isClosed = fold.classList.toggle("closed");
    toggle.textContent = isClosed ? label : "Show less";
    toggle.setAttribute("aria-expanded", !isClosed);
  }
  return fold;
}

/** Open every fold and `details` that hides the element. */
function reveal(element) {
  element.closest(".fold.closed")?.querySelector(":scope > .unfold").click();
  for (let details = element.closest("details"); details; details = details.parentElement.closest("details")) {
    if (!details.firstElementChild.contains(element)) details.open = true;
  }
}

/** Lines, of which those that start with "- " or "+ " are a diff. */
function diffLines(lines) {
  function drawLine(line) {
    const kind = { "- ": "minus", "+ ": "plus" }[line.slice(0, 2)];
    return kind ? make(`span.line.${kind}`, line.slice(0, 2), make("bdi", line.slice(2))) : make("span.line", line);
  }
  return make("pre.lines", lines.map(drawLine));
}

function toPaste(text) {
  const code = make("pre", text);
  const copy = button(".copy", copyCode, "Copy");
  async function copyCode() {
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(text).then(
      () => (copy.textContent = "Copied"),
      () => {},
    );
  }
  return make("div.paste", code, copy);
}

/** Draw the first of many items in `holder`. Returns the button that draws more. */
function paged(holder, items, draw, atLeast = 0) {
  let drawn = 0;
  const more = button(".more", () => {
    const last = holder.lastElementChild;
    drawUpTo(drawn + PAGE_SIZE);
    last.nextElementSibling.querySelector("a, button")?.focus();
  });
  function drawUpTo(end) {
    holder.append(...items.slice(drawn, end).map(draw));
    drawn = Math.min(end, items.length);
    more.textContent = `Show more (${number(items.length - drawn)} left)`;
    more.hidden = drawn === items.length;
  }
  drawUpTo(Math.max(PAGE_SIZE, atLeast));
  return more;
}

const wordsOf = (search) => search.toLowerCase().split(/\s+/).filter(Boolean);

/** Mark the words wherever they stand in the element's text. Returns the element. */
function highlight(element, words) {
  if (!words.length) return element;
  const literal = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(`(${words.map(literal).join("|")})`, "i");
  for (const node of textNodesOf(element)) {
    if (!pattern.test(node.data) || node.parentElement.closest("button, .label")) continue;
    const pieces = node.data.split(pattern).map((piece, index) => (index % 2 ? make("mark", piece) : piece));
    node.replaceWith(make("span", pieces));
  }
  return element;
}

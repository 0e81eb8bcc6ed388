// Building blocks. Whatever a user or an agent wrote reaches the page as a text node, and never as markup.

const PAGE_SIZE = 50;
const FOLD_LINES = 14;
const FOLD_CHARACTERS = 1500;
const SHORT_LIST = 10;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
// From one such letter to the last before a label's colon or the end of the line.
const RIGHT_TO_LEFT_PHRASE = new RegExp(`(${RIGHT_TO_LEFT.source}(?:(?!: ).)*${RIGHT_TO_LEFT.source}[.!?]?)`);
// A quotation that was cut short ends with its line. Hebrew has quotation marks inside words, which open none.
const QUOTATION = /(?<=(?<![\p{L}\p{N}\\])")([^"\\\n]*(?:\\.[^"\\\n]*)*)("|$)/mu;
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

/**
 * Whether most words outside quotations run from right to left, and no label such as `prompt.md:3: ` comes before them.
 * A browser goes by the first word, which may be a brand.
 */
function isRightToLeft(text) {
  if (!RIGHT_TO_LEFT.test(text)) return false;
  const unquoted = text.split(QUOTATION).filter((_, index) => index % 3 === 0);
  const [label, ...labelled] = unquoted[0].split("\n")[0].split(": ");
  if (labelled.length && !RIGHT_TO_LEFT.test(label)) return false;
  const words = unquoted.join(" ").match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  return words.length > 0 && words.filter((word) => RIGHT_TO_LEFT.test(word)).length >= words.length / 2;
}

/** A text as nodes, in which what runs from right to left keeps its order whatever stands around it. */
function inReadingOrder(text) {
  if (!RIGHT_TO_LEFT.test(text)) return [text];
  function isolated(piece) {
    const element = Object.assign(document.createElement("bdi"), { dir: isRightToLeft(piece) ? "rtl" : "ltr" });
    element.append(...piece.split(/(\\n)/).map((part, index) => (index % 2 ? make("bdi", part) : part)));
    return element;
  }
  const phrases = (piece) => piece.split(RIGHT_TO_LEFT_PHRASE).map((part, at) => (at % 2 ? isolated(part) : part));
  const outside = isRightToLeft(text) ? (piece) => piece : phrases;
  return text.split(QUOTATION).flatMap((piece, index) => (index % 3 === 1 ? isolated(piece) : outside(piece)));
}

/** Do that for an element that came with the page. */
function putInReadingOrder(element) {
  for (const node of textNodesOf(element)) {
    if (RIGHT_TO_LEFT.test(node.data)) node.replaceWith(make("bdi", node.data));
  }
  return element;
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
    if (typeof content === "string") element.append(...inReadingOrder(spelled(content)).filter(Boolean));
    else if (content instanceof Node) element.append(content);
    else Object.entries(content).forEach(([name, value]) => element.setAttribute(name, value));
  }
  if (element.matches("bdi, .text:not(.json), span.reason") && isRightToLeft(element.textContent)) element.dir = "rtl";
  return element;
}

function button(selector, onclick, ...contents) {
  return Object.assign(make(`button${selector}`, { type: "button" }, contents), { onclick });
}

/** A long text is cut to a few lines, with a button that shows the rest. All of it is in the page. */
function folded(element) {
  const shown = textNodesOf(element).filter((node) => !node.parentElement.hidden);
  const text = shown.map((node) => node.data).join("");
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
  element.closest(".unchanged[hidden]")?.previousElementSibling.click();
  element.closest(".fold.closed")?.querySelector(":scope > .unfold").click();
  for (let details = element.closest("details"); details; details = details.parentElement.closest("details")) {
    if (!details.firstElementChild.contains(element)) details.open = true;
  }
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

/** A sentence that ends in a colon and a command. */
function drawRemedy(remedy) {
  const [, sentence, command] = remedy.match(/^(.*?:) (.*)$/s);
  return make("div.remedy", make("p", sentence), toPaste(command));
}

/** Draw the `first` of many items in `holder`. Returns the button that draws more. */
function paged(holder, items, draw, first = PAGE_SIZE) {
  let drawn = 0;
  const more = button(".more", () => {
    const last = holder.lastElementChild;
    drawUpTo(drawn + PAGE_SIZE);
    const next = last.nextElementSibling;
    (next.matches("a") ? next : next.querySelector("a, button"))?.focus();
  });
  function drawUpTo(end) {
    holder.append(...items.slice(drawn, end).map(draw));
    drawn = Math.min(end, items.length);
    more.textContent = `Show more (${number(items.length - drawn)} left)`;
    more.hidden = drawn === items.length;
  }
  holder.replaceChildren();
  drawUpTo(first);
  return more;
}

/** Cut a list that came with the page to its `first` items, and a button. */
function shorten(list, first, draw = (item) => item) {
  (list.closest("table") ?? list).after(paged(list, [...list.children], draw, first));
}

const wordsOf = (search) => search.toLowerCase().split(/\s+/).filter(Boolean);

/** Mark the words wherever they stand in the element's text. Returns the element. */
function highlight(element, words) {
  if (!words.length) return element;
  const literal = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(`(${words.map(literal).join("|")})`, "i");
  for (const node of textNodesOf(element)) {
    if (!pattern.test(node.data) || node.parentElement.closest("button, .label")) continue;
    const marked = (piece) => Object.assign(document.createElement("mark"), { textContent: piece });
    node.replaceWith(...node.data.split(pattern).map((piece, index) => (index % 2 ? marked(piece) : piece)));
  }
  return element;
}

// A trial's steps, alone or beside those of an older trial.

const CODE_KINDS = ["tool", "result", "state", "printed", "options", "offered", "error"];
const SHORT_JSON = 48;

/** JSON with a line for each value, or null for other text. It moves only white space, so a number stays as written. */
function indented(text) {
  if (!/^\s*[[{]/.test(text)) return null;
  try {
    JSON.parse(text);
  } catch {
    return null;
  }
  if (text.length <= SHORT_JSON && !/.[[{]/s.test(text)) return text;
  let depth = 0;
  const newLine = (change) => `\n${"  ".repeat(Math.min((depth += change), 20))}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[[\]{},:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    if (token === ":") return ": ";
    return token.startsWith('"') ? JSON.stringify(JSON.parse(token)) : token.trim();
  });
}

const shownText = (step) => indented(texts[step.text]) ?? texts[step.text];

/** `contents` is the step's text with its changed words marked, where it has a partner that differs. */
function drawStep(step, contents = shownText(step)) {
  const kind = step.kind.replace(" ", "-");
  if (kind === "turn") return make("h3.turn", step.title);
  const text = texts[step.text];
  const isCode = CODE_KINDS.includes(kind) || indented(text) !== null;
  const body = kind === "stale" ? markedDiff(text) : make(isCode ? "div.text.code" : "div.text", contents);
  const title = kind !== "call" && step.title && make("b.title", make("bdi", step.title));
  const hasBody = text || !(step.title || step.facts);
  const items = step.items && make("ul.items", step.items.map((item) => make("li", make("span.quiet", "not met: "), texts[item])));
  return make(
    `div.step.${kind}`,
    make("span.label", badge(step.status) || (kind === "call" ? step.title : step.kind)),
    make("div.content", title, step.facts && make("span.facts", step.facts), hasBody && folded(body), items),
  );
}

/** Steps are partners if they do the same thing, whatever their text. */
function pairSteps(oldSteps, nowSteps) {
  const keyOf = (step) => (step.kind === "call" ? "call" : `${step.kind} ${step.title?.replace(/ \d\.\d\d/, "") ?? ""}`);
  const pairs = align(oldSteps.map(keyOf), nowSteps.map(keyOf));
  return pairs.map(([old, now]) => [oldSteps[old], nowSteps[now]]);
}

const differ = (old, now) => !old || !now || old.text !== now.text || old.status !== now.status;

/** What the conversation itself shows is left out, or every request after a difference would be one too. */
function requestsDiffer(old, now) {
  if (!old?.request || !now?.request) return false;
  const own = (step) => ["system", "options", "offered", "user"].includes(step.kind);
  return pairSteps(old.request.filter(own), now.request.filter(own)).some((pair) => differ(...pair));
}

function drawPair(old, now) {
  if (now?.kind === "turn" && old) return drawStep(now);
  const isReworded = old && now && old.text !== now.text && old.status === now.status;
  const marked = isReworded ? changedWords(shownText(old), shownText(now)) : [];
  return make(
    differ(old, now) ? "div.pair.differs" : "div.pair",
    make("div.before", old && drawStep(old, marked[0])),
    make("div.now", now && drawStep(now, marked[1])),
  );
}

/** A model call's request. It is drawn when it is opened, or at once if there is something to see in it. */
function drawRequest(old, now, words) {
  const parts = now?.request;
  if (!parts) return null;
  const isChanged = requestsDiffer(old, now);
  const NAMES = { system: "system prompt", options: "options", offered: "tools", result: "tool results", tool: "tool calls" };
  const news = new Set(parts.filter((part) => part.kind !== "as before").map((part) => NAMES[part.kind] ?? `${part.kind} message`));
  const about = news.size ? `new: ${[...news].join(", ")}` : "nothing new";
  const summary = make("summary", "Request ", isChanged && badge("differs"), make("span.quiet", ` ${about}`));
  const details = make("details.request", summary);
  function fill() {
    if (details.children.length === 1) details.append(highlight(drawSteps(parts, isChanged ? old.request : null, []), words));
  }
  details.ontoggle = fill;
  if (isChanged || words.length) fill();
  return details;
}

function drawSteps(steps, oldSteps, words) {
  const rows = oldSteps
    ? pairSteps(oldSteps, steps).map(([old, now]) => [highlight(drawPair(old, now), words), drawRequest(old, now, words)])
    : steps.map((step) => [highlight(drawStep(step), words), drawRequest(null, step, words)]);
  return make("div.steps", rows);
}

function drawTrial(trial, old, words) {
  const heading = (name, side) => make("div", make("h2", `${name} `, badge(side.status)), make("p.facts", texts[side.facts]));
  const head = old ? make("div.pair", heading("Before", old), heading("Now", trial)) : heading("Trial", trial);
  const steps = trial.steps.length ? drawSteps(trial.steps, old?.steps, words) : make("p.empty", "This trial has no transcript.");
  return make("section.card.trial", make("header", head), steps);
}

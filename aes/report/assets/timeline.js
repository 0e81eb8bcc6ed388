// A trial's steps, alone or beside those of an older trial.

const CODE_KINDS = ["tool", "result", "state", "printed", "options", "offered", "error"];
const PART_NAMES = {
  options: "options",
  system: "system prompt",
  offered: "tools",
  tool: "tool calls",
  result: "tool results",
  message: "message",
};
const SHORT_JSON = 48;
const ANSWER_KINDS = ["agent", "model", "assistant"];

/** JSON with a line for each value, or null for other text. It moves only white space, so a value stays as written. */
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
    return token.trim();
  });
}

/** The same JSON with a letter in place of each escape such as `\u00e9`. */
const decoded = (json) => json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"/g, (string) => JSON.stringify(JSON.parse(string)));

/** A step's text. Checks read an answer as it was written, so JSON is changed for the eye only at a click. */
function drawText(step, kind) {
  const text = texts[step.text];
  const json = indented(text);
  if (json === null) return folded(make(CODE_KINDS.includes(kind) ? "div.text.code" : "div.text", text));
  const forms = [ANSWER_KINDS.includes(kind) ? text : json, decoded(json)];
  const [written, readable] = forms.map((form) => folded(make("div.text.code.json", form)));
  const toggle = button(".link.reformat", flip, "Format");
  function flip() {
    const isWritten = written.isConnected;
    (isWritten ? written : readable).replaceWith(isWritten ? readable : written);
    toggle.textContent = isWritten ? "Show as written" : "Format";
  }
  return [written, forms[0] !== forms[1] && toggle];
}

function drawStep(step) {
  const kind = step.kind.replace(" ", "-");
  if (kind === "turn") return make("h3.turn", step.title);
  const text = texts[step.text];
  const body = kind === "stale" ? folded(markedDiff(text)) : drawText(step, kind);
  const title = kind !== "call" && step.title && make("b.title", make("bdi", step.title));
  const hasBody = text || !(step.title || step.facts);
  const items =
    step.items &&
    make(
      "ul.items",
      step.items.map((item) => make("li", make("span.quiet", "not met: "), texts[item])),
    );
  return make(
    `div.step.${kind}`,
    make("span.label", badge(step.status) || (kind === "call" ? step.title : step.kind)),
    make("div.content", title, step.facts && make("span.facts", step.facts), hasBody && body, items),
  );
}

/** Steps are partners if they do the same thing, whatever their text. */
function pairSteps(oldSteps, nowSteps) {
  const keyOf = (step) =>
    step.kind === "call" ? "call" : `${step.kind} ${step.title?.replace(/ \d\.\d\d/, "") ?? ""}`;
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

/** Gives the test of whether two steps of these trials can be compared. What one trial does not keep is no change. */
function comparable(oldTrial, nowTrial) {
  const isAnAnswer = (step, trial) => trial.steps.some((other) => other.kind === "agent" && other.text === step.text);
  // A trial that was rebuilt from its recording has only what the model said, and the answers.
  const isRebuilt = (trial) => trial.status !== "error" && !trial.steps.some((step) => step.kind === "verdict");
  const eitherIsRebuilt = isRebuilt(oldTrial) || isRebuilt(nowTrial);
  return (old, now) => {
    const step = old ?? now;
    if (eitherIsRebuilt && !["call", "model", "refusal", "tool", "agent"].includes(step.kind)) return false;
    if (old && now) return true;
    // The model's last words are a step only where the agent's answer is something else.
    if (step.kind === "model") return !isAnAnswer(step, old ? nowTrial : oldTrial);
    return !["system", "persona", "goal", "turn"].includes(step.kind);
  };
}

function drawPair(old, now, canCompare) {
  if ((now ?? old).kind === "turn") return drawStep(now ?? old);
  const isChanged = differ(old, now) && canCompare(old, now);
  const isReworded = isChanged && old && now && old.text !== now.text && old.status === now.status;
  const sides = [make("div.before", old && drawStep(old)), make("div.now", now && drawStep(now))];
  const bodies = sides.map((side) => side.querySelector(".text"));
  if (isReworded && bodies.every(Boolean)) markChanges(...bodies);
  return make(isChanged ? "div.pair.differs" : "div.pair", sides);
}

/** A model call's request. It is drawn when it is opened, or at once if there is something to see in it. */
function drawRequest(old, now, words) {
  const parts = now?.request;
  if (!parts) return null;
  const isChanged = requestsDiffer(old, now);
  const newParts = parts.filter((part) => part.kind !== "as before");
  const news = new Set(newParts.map((part) => PART_NAMES[part.kind] ?? `${part.kind} message`));
  const about = news.size ? `new: ${[...news].join(", ")}` : "nothing new";
  const summary = make("summary", "Request ", isChanged && badge("differs"), make("span.quiet", ` ${about}`));
  const details = make("details.request", summary);
  function fill() {
    if (details.children.length === 1)
      details.append(highlight(drawSteps(parts, isChanged ? old.request : null, []), words));
  }
  details.ontoggle = fill;
  if (isChanged || words.length) fill();
  return details;
}

function drawSteps(steps, oldSteps, words, canCompare = () => true) {
  const pairs = oldSteps ? pairSteps(oldSteps, steps) : steps.map((step) => [null, step]);
  const rows = pairs.map(([old, now]) => {
    const row = oldSteps ? drawPair(old, now, canCompare) : drawStep(now);
    return [highlight(row, words), drawRequest(old, now, words)];
  });
  return make("div.steps", rows);
}

function drawTrial(trial, old, words) {
  const heading = (name, side) =>
    make("div", make("h2", `${name} `, badge(side.status)), make("p.facts", texts[side.facts]));
  const head = old ? make("div.pair", heading("Before", old), heading("Now", trial)) : heading("Trial", trial);
  const steps = trial.steps.length && drawSteps(trial.steps, old?.steps, words, old && comparable(old, trial));
  return make("section.card.trial", make("header", head), steps || make("p.empty", "This trial has no transcript."));
}

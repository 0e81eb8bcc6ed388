// One case's page.

const MOST_REASONS = 3;

/** Say in which run the case's present stretch of failures began, or else when it last failed. */
function storyOf(item) {
  const statuses = item.history.map((result) => (result === null ? null : results[result][0]));
  const isFailure = (status) => status === "failed" || status === "error";
  const lastFailure = statuses.findLastIndex(isFailure);
  if (item.status === "in part") return null;
  if (lastFailure < 0) return [make("p.quiet", `It failed in none of these ${count(runs.length, "run")}.`)];
  const lastPass = statuses.lastIndexOf("passed", lastFailure);
  const first = statuses.findIndex((status, index) => index > lastPass && isFailure(status));
  const named = (index) => [
    make("b", index === runs.length - 1 ? "this run" : make("bdi", runs[index].name)),
    ` (${runs[index].about})`,
  ];
  const passesAgain = statuses.lastIndexOf("passed") > lastFailure;
  if (passesAgain) return [make("p", "It last failed in ", named(lastFailure), ".")];
  if (lastPass < 0) {
    const sentence = make(
      "p",
      "It failed in ",
      named(first),
      ", and had not passed here before. Look further back with:",
    );
    return [sentence, toPaste(`aes history ${quoted(item.name)}`)];
  }
  const wasEdited = item.edits.some((index) => index > lastPass && index <= first);
  const sentence = make(
    "p.story",
    ["It began to fail in ", named(first), ", after passing in ", named(lastPass), "."],
    wasEdited && " The case itself changed in between.",
  );
  return [sentence, toPaste(`aes diff ${quoted(runs[lastPass].id)} ${quoted(runs[first].id)}`)];
}

/** A word for a shell. */
const quoted = (word) => (/^[\w./:@+=,-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

function drawHistory(item, chosenId) {
  if (item.history.filter((result) => result !== null).length < 2) return null;
  const chosen = runs.findIndex((run, index) => run.id === chosenId && item.history[index] !== null);
  const cells = runs.map((run, index) => {
    const cell = historyCell(item, index);
    if (!cell) return make("span.cell.absent", { title: `Not in ${run.name}` });
    const element = drawCell(cell);
    element.id = `run-${index}`;
    if (index === (chosen < 0 ? runs.length - 1 : chosen)) {
      element.setAttribute("aria-current", true);
      element.tabIndex = 0;
    }
    return element;
  });
  const strip = make("div.strip.compact", make("h2", "History"), cells);
  strip.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const links = [...strip.querySelectorAll("a")];
    if (step && !event.altKey) links[links.indexOf(event.target) + step]?.focus();
  };
  return make("section.card.history", strip, chosen < 0 ? storyOf(item) : drawPastRun(item, chosen));
}

function drawPastRun(item, index) {
  const [status, passes, reason] = results[item.history[index]];
  const run = runs[index];
  return [
    make(
      "p.past",
      badge(status),
      " in ",
      make("b", make("bdi", run.name)),
      ` (${run.about}). ${passes} trials passed.`,
    ),
    texts[reason] && make("p.text", texts[reason]),
    make("p.quiet", "The transcript below is that of this report's run. See the earlier one with:"),
    toPaste(`aes show ${quoted(item.name)} --run ${quoted(run.id)}`),
  ];
}

function drawCaseBar(item, listed) {
  const position = listed.indexOf(item);
  function neighbour(id, label, sign, other) {
    if (!other || position < 0) return make("span.button.off", { "aria-hidden": true }, sign);
    return make(
      "a.button",
      { id, href: addressWith({ ...CLOSED, case: other.name }), "aria-label": label, title: label },
      sign,
    );
  }
  return make(
    "nav.casebar",
    { "aria-label": "Cases" },
    make("a.button", { id: "back", href: addressWith(CLOSED) }, "← Cases"),
    make("bdi.quiet.which", item?.name),
    position >= 0 && make("span.quiet", `${number(position + 1)} of ${number(listed.length)}`),
    neighbour("previous", "Previous case", "‹", listed[position - 1]),
    neighbour("next", "Next case", "›", listed[position + 1]),
  );
}

/** What went wrong in a drawn trial, as a line for each step. A click leads to the step. */
function drawReasons(trial) {
  const steps = [...trial.querySelectorAll(":scope > .steps > .step, :scope > .steps > .pair > .now > .step")];
  const wrong = steps.filter((step) => step.matches(".stale, .error, .reason, :has(> .label > :is(.bad, .warn))"));
  function drawReason(step) {
    const [label, title, text] = [".label", ".title", ".text"].map((part) => step.querySelector(part)?.textContent);
    const said = make("span", title && make("b", title), " ", text?.slice(0, 2 * FOLD_CHARACTERS));
    return button(".why", () => bringIntoView(step), label !== "reason" && badge(label), said);
  }
  const list = make("div.reasons");
  return wrong.length > 0 && [list, paged(list, wrong, drawReason, MOST_REASONS)];
}

function bringIntoView(element) {
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: element.offsetHeight > innerHeight / 2 ? "start" : "center" });
}

/** `listed` is the cases that the filters leave, in their order. */
function drawCase(address, listed) {
  const item = cases.find((each) => each.name === address.case);
  if (!item) return [drawCaseBar(item, listed), make("h1.card.empty", `This report has no case "${address.case}".`)];
  const words = wordsOf(address.q ?? "");
  const trial = item.trials[address.trial - 1] ?? item.trials[item.first];
  const tabs = item.trials.map((each, index) => {
    const attributes = {
      id: `trial-${index}`,
      href: addressWith({ trial: `${index + 1}` }),
      "aria-current": each === trial,
    };
    return make("a", attributes, `Trial ${index + 1} `, badge(each.status));
  });
  const drawnTrial = trial && drawTrial(trial, item.old, words);
  const heading = make(
    `div.decision.${toneOf(item.status)}`,
    make(
      "h1",
      { tabindex: -1 },
      highlight(make("bdi.name", item.name), words),
      " ",
      badge(item.status),
      changeBadges(item),
    ),
    make("p.quiet", [item.place, ...item.groups].filter(Boolean).join(" · ")),
    item.notes.map((note) => make("p.text", texts[note])),
    trial && drawReasons(drawnTrial),
    item.remedy && drawRemedy(item.remedy),
  );
  return [
    drawCaseBar(item, listed),
    heading,
    drawHistory(item, address.run),
    tabs.length > 1 && make("nav.tabs", { "aria-label": "Trials" }, tabs),
    drawnTrial,
  ];
}

/** Unfold the first match of the search, or else the first difference. Returns it, unless a reason is to be read first. */
function revealFirstNews(page) {
  const difference = page.querySelector(".differs");
  difference?.prepend(make("span.label.first", "First difference"));
  const match = page.querySelector(".trial mark");
  const changed = [...(difference?.querySelectorAll("del, ins") ?? [])];
  for (const element of match ? [match] : [difference, ...changed]) element && reveal(element);
  const change = changed[0] ?? difference;
  const jump = button(".link.jump", () => bringIntoView(change), "Go to the first difference");
  if (change) page.querySelector(".decision").append(jump);
  return match ?? (page.querySelector(".why") ? null : change);
}

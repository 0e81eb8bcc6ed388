// The run's page: its cases as a list or a grid, with search, filters and sorting, and its charts.

const STATUSES = ["failed", "in part", "error", "stale", "pending", "skipped", "passed"];
const CHANGES = ["regressed", "undecided", "known failure", "flaky", "fixed", "changed", "new"];
const SNIPPET = 60;

/** What makes the run red is first. Within that the status decides, and then how the case changed. */
function rank(item) {
  const change = item.changes.length ? CHANGES.indexOf(item.changes[0]) : CHANGES.length;
  return (item.fatal ? 0 : 100) + 10 * STATUSES.indexOf(item.status) + change;
}

/** The values that a case has for each filter. */
const FILTERS = { status: (item) => [item.status], change: (item) => item.changes, group: (item) => item.groups };
/** Each sorts with the worst first. A case that lacks the figure is last in both directions. */
const SORTS = {
  status: { label: "Status", of: rank },
  name: { label: "Case", of: (item) => item.name.toLowerCase() },
  score: { label: "Score", of: (item) => item.score[0] },
  cost: { label: "Cost", of: (item) => item.cost[0], largestFirst: true },
  time: { label: "Time", of: (item) => item.time[0], largestFirst: true },
};

function sortOf(address) {
  const name = (address.sort ?? "").replace(/^-/, "");
  return Object.hasOwn(SORTS, name)
    ? { name, isReversed: address.sort !== name }
    : { name: "status", isReversed: false };
}

function sorted(items, address) {
  const { name, isReversed } = sortOf(address);
  const direction = isReversed === Boolean(SORTS[name].largestFirst) ? 1 : -1;
  const keyed = items.map((item) => [SORTS[name].of(item), item]);
  keyed.sort(([a], [b]) => (a === null) - (b === null) || direction * ((a > b) - (a < b)));
  return keyed.map(([, item]) => item);
}

/** The texts that a search looks in. Prompts, tools' definitions and passed verdicts would match every case. */
function textsOf(item) {
  if (!item.searched) {
    const steps = item.trials.flatMap((trial) => trial.steps).filter((step) => step.status !== "passed");
    const messages = steps.flatMap((step) => step.request ?? []).filter((part) => part.kind === "user");
    const said = [...steps.filter((step) => step.kind !== "system"), ...messages];
    const titles = steps.filter((step) => step.kind !== "call" && step.kind !== "turn").map((step) => step.title ?? "");
    const names = [item.name, ...item.groups.map((group) => group.replace(/^\w+: /, "")), ...titles];
    item.searched = {
      names: names.join("\n").toLowerCase(),
      indexes: [...new Set([item.reason, ...said.map((step) => step.text)])],
    };
  }
  return item.searched;
}

const lowerTexts = [];
const lowerText = (index) => (lowerTexts[index] ??= texts[index].toLowerCase());

function search(words) {
  return words.reduce((items, word) => {
    const known = [];
    const holdsWord = (index) => (known[index] ??= lowerText(index).includes(word));
    return items.filter((item) => textsOf(item).names.includes(word) || textsOf(item).indexes.some(holdsWord));
  }, cases);
}

/** The cases that the address leaves, and for each filter those that the other filters leave. */
function select(address) {
  const found = search(wordsOf(address.q ?? ""));
  function butFor(skipped) {
    const inUse = Object.keys(FILTERS).filter((filter) => address[filter] && filter !== skipped);
    return found.filter((item) => inUse.every((filter) => FILTERS[filter](item).includes(address[filter])));
  }
  return { listed: sorted(butFor(null), address), butFor };
}

function drawChips(address, butFor) {
  function chips(filter, words) {
    const left = butFor(filter);
    const has = (word) => (item) => !word || FILTERS[filter](item).includes(word);
    const present = words.filter((word) => word === address[filter] || cases.some(has(word)));
    return present.map((word) => {
      const isOn = (address[filter] ?? "") === word;
      const total = left.filter(has(word)).length;
      const attributes = { id: `${filter}-${word.replace(" ", "-")}`, "aria-pressed": isOn };
      const tone = word ? `.${toneOf(word)}` : "";
      return button(
        `.chip${tone}`,
        () => go({ [filter]: isOn ? "" : word }),
        attributes,
        `${word || "all"} `,
        make("b", number(total)),
      );
    });
  }
  const changes = chips("change", CHANGES);
  byId("chips").replaceChildren(
    ...chips("status", ["", ...STATUSES]),
    ...(changes.length ? [make("i"), ...changes] : []),
  );
}

function drawGroups(address, left) {
  const totals = new Map([...new Set(cases.flatMap((item) => item.groups))].sort().map((group) => [group, 0]));
  for (const group of left.flatMap((item) => item.groups)) totals.set(group, totals.get(group) + 1);
  const options = [...totals].map(([group, total]) => make("option", { value: group }, `${group} (${number(total)})`));
  byId("group").replaceChildren(
    make("option", { value: "" }, "Every group"),
    make("optgroup", { label: "Groups" }, options),
  );
  byId("group").value = address.group ?? "";
}

function drawSorts(address) {
  const { name: current, isReversed } = sortOf(address);
  const buttons = Object.entries(SORTS).map(([name, { label, largestFirst = false }]) => {
    const isOn = name === current;
    const arrow = isOn && (isReversed === largestFirst ? " ↑" : " ↓");
    const choose = () => go({ sort: isOn && !isReversed ? `-${name}` : name });
    return button(".link", choose, { id: `sort-${name}`, "aria-pressed": isOn }, label, arrow);
  });
  byId("sorts").replaceChildren(...buttons);
}

/** The case's reason, or the place in its transcript at which the search matched. */
function excerpt(item, words) {
  const word = words.find((each) => !item.name.toLowerCase().includes(each) && !lowerText(item.reason).includes(each));
  const index = word && textsOf(item).indexes.find((each) => lowerText(each).includes(word));
  if (index === undefined) return texts[item.reason];
  const start = Math.max(lowerText(index).indexOf(word) - SNIPPET / 2, 0);
  return `${start ? "… " : ""}${texts[index].slice(start, start + 4 * SNIPPET)}`.replace(/\p{Cs}/gu, "");
}

function drawRow(item, words) {
  const said = excerpt(item, words);
  return make(
    "a.row",
    { href: addressWith({ ...CLOSED, case: item.name }) },
    badge(item.status),
    make(
      "span.what",
      make("span", highlight(make("bdi.name", item.name), words), changeBadges(item)),
      said && highlight(make("span.reason", said), words),
    ),
    ["score", "cost", "time"].map((figure) =>
      make(`span.figure.${figure}${item[figure][0] === null ? ".none" : ""}`, item[figure][1]),
    ),
  );
}

/** `first` is how many of the cases to draw. */
function drawCases(address, listed, first) {
  const words = wordsOf(address.q ?? "");
  if (!listed.length) {
    const clear = make("a", { href: addressWith({ q: "", status: "", change: "", group: "" }) }, "Show all cases");
    const message = words.length ? `No case matches "${address.q.trim()}"` : "No case matches";
    const filtered = address.status || address.change || address.group ? " with these filters" : "";
    return cases.length ? make("p.empty", `${message}${filtered}. `, clear) : make("p.empty", "This run has no cases.");
  }
  if (address.view === "history") {
    const columns = runs.map((run, index) => ({
      name: index === runs.length - 1 ? "this run" : run.kind,
      note: run.brief,
      title: `${run.name} (${run.about})`,
    }));
    const rowOf = (item) => ({ name: item.name, cells: runs.map((_, index) => historyCell(item, index)) });
    const legend = Object.entries(SIGNS).map(([status, sign]) =>
      make("span", make(`span.cell.${toneOf(status)}`, sign), status),
    );
    const edits = runs.some((run) => run.brief.endsWith("*")) && make("span", "* with uncommitted edits");
    const grid = drawGrid(columns, listed, rowOf, { compact: true, words, first });
    return make("div", grid, make("p.legend.compact", legend, edits));
  }
  const list = make("div");
  return make(
    "div",
    list,
    paged(list, listed, (item) => drawRow(item, words), first),
  );
}

function drawOverview(address, { listed, butFor }, first) {
  const view = ["history", "figures"].includes(address.view) ? address.view : "";
  for (const tab of document.querySelectorAll("a[data-view]")) {
    tab.href = addressWith({ view: tab.dataset.view });
    tab.setAttribute("aria-current", tab.dataset.view === view);
  }
  byId("findings")?.toggleAttribute("hidden", view !== "");
  byId("charts").hidden = view !== "history";
  byId("sorts").hidden = view === "history" || !listed.length;
  byId("figures").hidden = view !== "figures";
  byId("cases").hidden = view === "figures";
  if (byId("search").value !== (address.q ?? "")) byId("search").value = address.q ?? "";
  byId("count").textContent = `${number(listed.length)} of ${number(cases.length)}`;
  drawChips(address, butFor);
  drawGroups(address, butFor("group"));
  drawSorts(address);
  byId("rows").replaceChildren(drawCases(address, listed, first));
  byId("rows").querySelector(".scrolls")?.scrollTo(1e6, 0);
}

/** A slider lies over the chart, so that keys and touch choose a run as the pointer does. */
function enliven(chart) {
  const slider = chart.querySelector("input");
  const dots = [...chart.querySelectorAll("circle")];
  slider.oninput = () => {
    const chosen = dots[slider.value - 1];
    dots.forEach((dot) => dot.classList.toggle("chosen", dot === chosen));
    chart.querySelector(".reading").textContent = chosen.textContent;
    slider.setAttribute("aria-valuetext", chosen.textContent);
  };
  slider.onpointermove = (event) => {
    slider.value = 1 + Math.round((event.offsetX / slider.clientWidth) * (dots.length - 1));
    slider.oninput();
  };
  slider.oninput();
}

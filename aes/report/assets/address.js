// The report's data, and the view of it that the page's address names.

// A text of a case is its index in `texts`, and an entry of its history is an index in `results`.
const { cases, runs, results, texts } = JSON.parse(byId("data").textContent);

const TONES = {
  good: ["passed", "fixed"],
  bad: ["failed", "in part", "error", "regressed", "critical", "high"],
  plain: ["skipped", "new", "changed"],
};
const SIGNS = { passed: "✓", failed: "✕", error: "!", stale: "~", pending: "?", skipped: "–" };
const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "warn";
const badge = (word) => word && make(`span.badge.${toneOf(word)}`, word);
const changeBadges = (item) => item.changes.map((word) => [" ", badge(word)]);

/** It holds `view`, `q`, `status`, `change`, `group` and `sort`, and for one case `case`, `trial` and `run`. */
const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const CLOSED = { case: "", trial: "", run: "" };

/** The present address, with these changes. An empty value removes its name. */
function addressWith(changes) {
  const pairs = Object.entries({ ...readAddress(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(pairs)}`.replaceAll("%2F", "/");
}

/** One run of one case, as a cell of a grid. */
function historyCell(item, index) {
  if (item.history[index] === null) return null;
  const [status, passes, reason] = results[item.history[index]];
  const isOwnRun = index === runs.length - 1;
  const isRedInPart = isOwnRun && item.status === "in part";
  const run = `${runs[index].name} (${runs[index].about})`;
  return {
    text: isRedInPart ? SIGNS.failed : SIGNS[status],
    tone: isRedInPart ? "bad" : toneOf(status),
    label: `${item.name}, ${run}: ${isOwnRun ? item.status : status}, ${passes} trials passed. ${texts[reason]}`.trim(),
    href: addressWith({ ...CLOSED, case: item.name, run: isOwnRun ? "" : runs[index].id }),
  };
}

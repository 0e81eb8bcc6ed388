"use strict";
// Whatever comes from a case reaches the page as a text node, and never as markup.

const PAGE = 100;
const byId = (id) => document.getElementById(id);
const cases = JSON.parse(byId("case-data").textContent);
const prompts = JSON.parse(byId("prompt-data").textContent);
const rank = (item) => (item.fatal ? 0 : item.status !== "passed" && item.status !== "skipped" ? 1 : item.word ? 2 : 3);
cases.sort((a, b) => rank(a) - rank(b));
let chip = "all";
let matching = cases;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.flat().filter(Boolean));
  return element;
}

const badge = (word) => word && make("span", `badge ${word}`, word);
const sign = (line) => (line.startsWith("- ") ? "minus" : line.startsWith("+ ") ? "plus" : "");
const lines = (texts) => texts.length && make("pre", "lines", texts.map((line) => make("span", sign(line), line)));

function step([kind, text], differs) {
  return make("div", `step ${kind}${differs ? " differs" : ""}`, make("span", "", kind), make("div", "text", text));
}

function verdict([status, subject, reason]) {
  return make("div", "verdict", badge(status), make("div", "", make("b", "", subject), " ", reason));
}

function trialView(trial, title, other) {
  const shared = other && new Set(other.steps.map(String));
  const prompt = (index) => step(["system", prompts[index]], other && !other.prompts.includes(index));
  return make(
    "div",
    "trial",
    title && make("h3", "", title, " ", badge(trial.status)),
    trial.prompts.length && make("details", "", make("summary", "quiet", "System prompt"), trial.prompts.map(prompt)),
    trial.steps.map((each) => step(each, shared && !shared.has(String(each)))),
    trial.printed && step(["printed", trial.printed]),
    trial.warnings.map((text) => step(["warning", text])),
    [...trial.verdicts, ...trial.events].map(verdict),
    lines(trial.trouble),
    make("p", "quiet", trial.facts.join(" · ")),
  );
}

function choices(holder, labels, first, choose) {
  const pick = (index) => {
    [...holder.children].forEach((button, at) => button.setAttribute("aria-pressed", at === index));
    choose(index);
  };
  labels.forEach((label, index) => {
    holder.appendChild(make("button", "", label)).onclick = () => pick(index);
  });
  pick(first);
}

function inside(item) {
  const sides = make("div", "sides");
  const tabs = make("div", "tabs");
  const labels = item.trials.map((trial, index) => `Trial ${index + 1}: ${trial.status}`);
  if (labels.length) {
    choices(tabs, labels, item.first, (index) => {
      const trial = item.trials[index];
      if (item.old) sides.replaceChildren(trialView(item.old, "Before", trial), trialView(trial, "Now", item.old));
      else sides.replaceChildren(trialView(trial));
    });
  }
  const about = make("p", "quiet", [item.place, ...item.groups].filter(Boolean).join(" · "));
  return make("div", "inside", about, lines(item.notes), labels.length > 1 && tabs, sides);
}

function row(item) {
  const name = make("span", "name", item.name);
  const tail = [make("span", "reason", item.reason), make("span", "score", item.score)];
  const element = make("details", "case", make("summary", "", badge(item.status), name, badge(item.word), tail));
  element.addEventListener("toggle", () => element.append(inside(item)), { once: true });
  return element;
}

function showMore() {
  const rows = byId("rows");
  rows.append(...matching.slice(rows.children.length, rows.children.length + PAGE).map(row));
  byId("more").hidden = rows.children.length >= matching.length;
}

function searchable(item) {
  const texts = item.trials.map((t) => [t.steps.map(([, text]) => text), t.verdicts, t.events, t.trouble, t.printed]);
  return (item.text ??= [item.name, item.reason, item.groups, texts].flat(4).join("\n").toLowerCase());
}

function list(found) {
  matching = found;
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")}`;
  byId("rows").replaceChildren();
  showMore();
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const group = byId("group").value;
  list(
    cases.filter(
      (item) =>
        ["all", item.status, item.word].includes(chip) &&
        (!group || item.groups.includes(group)) &&
        words.every((word) => searchable(item).includes(word)),
    ),
  );
}

function follow({ case: name = "", group = "" }) {
  byId("search").value = name;
  byId("group").value = group;
  byId("chips").firstChild.click();
  if (name) {
    list(cases.filter((item) => item.name === name));
    byId("rows").firstChild.open = true;
  }
}

const counts = new Map([["all", cases.length]]);
for (const word of cases.flatMap((item) => [item.status, item.word])) {
  if (word) counts.set(word, (counts.get(word) ?? 0) + 1);
}
for (const group of [...new Set(cases.flatMap((item) => item.groups))].sort()) {
  byId("group").append(new Option(group, group));
}
choices(byId("chips"), [...counts].map(([word, number]) => `${word} ${number}`), 0, (index) => {
  chip = [...counts.keys()][index];
  filter();
});
byId("search").oninput = byId("group").onchange = filter;
byId("more").onclick = showMore;
for (const link of document.querySelectorAll("a[data-case], a[data-group]")) link.onclick = () => follow(link.dataset);
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};

"""One HTML file that needs no network: a `Document`, or the viewer of a run.

Each is a template of `assets/`, with the styles and scripts inlined. The viewer holds the cases as JSON, and its
scripts draw them when they are asked for.
"""

import base64
import functools
import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from operator import attrgetter
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup, escape

from aes.core.result import CaseResult, RunInfo, Trial
from aes.core.text import JsonObject, spell_controls
from aes.core.transcript import Usage
from aes.core.verdict import JUDGED, Status
from aes.gate.differences import contrasting_trials
from aes.gate.summary import Summary, mean
from aes.history.trends import PastCase, PastRun, past_case
from aes.report import wording
from aes.report.describe import Limits, describe
from aes.report.document import Block, Document, Heading, Level, level_of
from aes.report.json import safe_json
from aes.report.report import Report
from aes.report.trials import Step, timeline, trial_facts

_CI_COMMAND = re.compile(r"(?m)^([^\S\n]*):(?=:)|#(?=#\[)")
_IN_PART = "in part"
"""The status shown for a case that reaches its pass rate and still makes the run red."""
_LEVELS = {status.value: level_of(status) for status in Status} | {_IN_PART: Level.BAD}


def render(subject: Report | Document) -> Iterator[str]:
    """The page, in pieces. Every value is escaped, and the browser runs no script but the page's own."""
    if isinstance(subject, Report):
        return _viewer(subject)
    cards: list[list[Block]] = []
    for block in subject.blocks:
        if isinstance(block, Heading) or not cards:
            cards.append([])
        cards[-1].append(block)
    return _fill("document.html", ["document.js"], document=subject, cards=cards)


def _viewer(report: Report) -> Iterator[str]:
    document = describe(report, Limits(names=0, drifts=None, whole_diffs=True))
    *sections, figures = document.blocks
    earlier = report.earlier()
    runs = [*earlier, PastRun(report.run.info, report.summary, {})]
    statuses = Counter(_status(report, case) for case in report.run)
    old_run = report.old_run if report.is_diff else None
    return _fill(
        "run.html",
        ["address.js", "timeline.js", "case.js", "overview.js", "run.js"],
        report=report,
        info=report.run.info,
        document=document,
        shares=[(status, level, statuses[status]) for status, level in _LEVELS.items()],
        sections=sections,
        figures=figures,
        charts=charts(runs),
        runs=[_run_data(run.info) for run in runs],
        old_run=_run_data(old_run.info) if old_run and old_run.info.started else None,
        cases=_CaseData(report, earlier),
    )


def _fill(template: str, scripts: Sequence[str], **values: Any) -> Iterator[str]:
    environment = Environment(
        loader=FunctionLoader(_asset),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _escaped(value) if type(value) is str else value,
    )
    environment.filters |= {
        "as_lines": "\n".join,
        "case_name": wording.case_name,
        "embedded": _embedded,
        "in_address": functools.partial(quote, errors="replace"),
        "seconds": wording.seconds,
        "with_code": _with_code,
    }
    theme_script = _asset("theme.js")
    script = '"use strict";\n' + "\n".join(map(_asset, ["elements.js", "changes.js", "grid.js", *scripts]))
    return environment.get_template(template).generate(
        theme_script=Markup(theme_script),
        script=Markup(script),
        script_hashes=Markup(f"{_hash(theme_script)} {_hash(script)}"),
        **values,
    )


def _asset(name: str) -> str:
    return (files("aes.report") / "assets" / name).read_text("utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _escaped(text: str) -> Markup:
    """Text as HTML. The file may be printed in a CI log, so a workflow command is written with an entity."""
    escaped = str(escape(spell_controls(text)))
    return Markup(_CI_COMMAND.sub(lambda match: f"{match[0][:-1]}&#{ord(match[0][-1])};", escaped))


def _embedded(value: Any) -> Markup:
    """JSON that can stand in a `script` element."""
    return Markup(safe_json(value).replace("<", "\\u003c"))


def _with_code(text: str) -> Markup:
    """Text as HTML, with the words between backticks as code. The backticks stay, as they may be an agent's."""
    return Markup(re.sub(r"`([^`\n]+)`", r"`<code>\1</code>`", str(_escaped(text))))


def _run_data(info: RunInfo) -> dict[str, str]:
    """How a run is named: by `name` and `about` in a sentence, and by `kind` and `brief` above a narrow column."""
    return {
        "id": info.id,
        "name": info.label or info.id,
        "about": wording.run_facts(info, info.edits),
        "kind": info.label or info.source,
        "brief": f"{info.started[5:16].replace('T', ' ')} {(info.commit or '')[:7]}{'*' if info.edits else ''}".strip(),
    }


def charts(runs: Sequence[PastRun]) -> Iterator[JsonObject]:
    """A chart for each figure that at least two runs know. The last of the runs is the one that is reported.

    A dot's `x` and `y` are in per cent of the chart, from its top left.
    """
    for title, read, written, full_scale in (
        ("Pass rate", attrgetter("pass_rate"), wording.percent, 1.0),
        ("Cost of a trial", _trial_cost, wording.dollars, None),
        ("Latency of a trial", attrgetter("mean_seconds"), wording.seconds, None),
    ):
        values = [read(run.summary) if run.summary.judged else None for run in runs]
        known = [(run, value) for run, value in zip(runs, values, strict=True) if value is not None]
        if len(known) < 2:
            continue
        top = full_scale or max(value for _, value in known) or 1.0
        dots = []
        for index, (run, value) in enumerate(known):
            note = "{} in {name}: {}, {about}".format(written(value), _counts(run.summary), **_run_data(run.info))
            x = round(100 * index / (len(known) - 1), 2)
            y = round(100 * (1 - value / top), 2)
            dots.append({"x": x, "y": y, "note": note, "is_partial": run.info.filtered})
        own_figure = wording.written_or("not known", values[-1], written)
        yield {"title": title, "own_figure": own_figure, "top": written(top), "dots": dots}


def _counts(summary: Summary) -> str:
    """How many of the judged cases passed. The pass rate beside it is over the judged cases too."""
    unjudged = summary.total - summary.judged
    return f"{summary.passed}/{summary.judged} passed" + (f", {unjudged:,} not judged" if unjudged else "")


def _trial_cost(summary: Summary) -> float | None:
    usage = summary.usage
    return None if usage.cost is None or usage.unknown_cost else usage.cost / summary.trials.trials


class _CaseData:
    """The data of each case for the viewer's scripts, made as it is iterated over.

    A text stands in it as its number in `texts`, so that the file holds each text once. Likewise `results` numbers
    how a case ended in some run. Looking up a new key gives it the next number, so both are whole only afterwards.
    """

    def __init__(self, report: Report, earlier: Sequence[PastRun]) -> None:
        self._report = report
        self._earlier = earlier
        self.texts: dict[str, int] = defaultdict(itertools.count().__next__)
        self.results: dict[tuple[Status, str, int], int] = defaultdict(itertools.count().__next__)

    def __iter__(self) -> Iterator[JsonObject]:
        return map(self._case, self._report.run)

    def _case(self, case: CaseResult) -> JsonObject:
        report = self._report
        before, now = _trials_to_compare(report, case)
        total_cost = Usage.total(trial.usage for trial in case.trials).cost
        cost = None if total_cost is None else total_cost / len(case.trials)
        seconds = mean([trial.seconds for trial in case.trials])
        history = [*(run.cases.get(case.key) for run in self._earlier), past_case(case)]
        return {
            "name": wording.case_name(case.key),
            "status": _status(report, case),
            "changes": _labels(report, case),
            "fatal": case.key in report.gate.fatal,
            "reason": self.texts[wording.one_line(case.reason or (now.reason if now else ""))],
            "score": [case.score, wording.score(case.score) or "–"],
            "cost": [cost, wording.written_or("–", cost, wording.dollars)],
            "time": [seconds, wording.written_or("–", seconds, wording.seconds)],
            "place": wording.case_place(case),
            "groups": _groups(case),
            "notes": [self.texts[note] for note in _notes(report, case)],
            "remedy": wording.next_step(report, case),
            "trials": [self._trial(trial) for trial in case.trials],
            "first": next((index for index, trial in enumerate(case.trials) if trial is now), 0),
            "old": self._trial(before) if before else None,
            "history": [self._result(past) if past else None for past in history],
            "edits": _edits(history),
        }

    def _trial(self, trial: Trial) -> JsonObject:
        return {
            "status": trial.status,
            "facts": self.texts[" · ".join(trial_facts(trial))],
            "steps": [self._step(step) for step in timeline(trial)],
        }

    def _step(self, step: Step) -> JsonObject:
        data: JsonObject = {"kind": step.kind, "text": self.texts[step.text]}
        optional = {
            "title": step.title,
            "status": step.status,
            "facts": " · ".join(step.facts),
            "items": [self.texts[item] for item in step.items],
            "request": [self._step(part) for part in step.request],
        }
        return data | {name: value for name, value in optional.items() if value}

    def _result(self, past: PastCase) -> int:
        return self.results[past.status, str(past.counts), self.texts[wording.one_line(past.reason)]]


def _status(report: Report, case: CaseResult) -> str:
    return _IN_PART if case.passed and case.key in report.gate.fatal else case.status.value


def _labels(report: Report, case: CaseResult) -> list[str]:
    """The comparison's labels, and `flaky` for a case whose mixed trials do not make the run red."""
    labels = report.labels_of(case)
    is_harmlessly_mixed = case.flaky and case.key not in report.gate.fatal
    return ["flaky", *labels] if is_harmlessly_mixed and {"flaky", "known failure"}.isdisjoint(labels) else labels


def _trials_to_compare(report: Report, case: CaseResult) -> tuple[Trial | None, Trial | None]:
    """The old trial, where it is worth showing, and the new one to open at.

    A stale case has no old one: its agent was stopped part of the way, so all that follows would seem changed.
    """
    may_differ = case.status is not Status.STALE and (report.is_diff or report.labels_of(case))
    old = report.old.get(case.key) if may_differ else None
    differs = old and (old.status is not case.status or report.behaviour_changes(case))
    before, now = contrasting_trials(old, case) if old and differs else (None, None)
    worst = wording.worst_trial(case)
    must_show_worst = _status(report, case) == _IN_PART or (worst and worst.safety_events)
    return before, worst if must_show_worst else now or worst


def _notes(report: Report, case: CaseResult) -> Iterator[str]:
    fall = wording.fall_lines(report, case) if case.status in JUDGED else []
    yield from fall
    if wording.was_repeated(case) and not fall:
        yield wording.trials_passed(case) + ", but it makes the run red." * (_status(report, case) == _IN_PART)
    if case.reason and not any(trial.reason and case.reason.endswith(trial.reason) for trial in case.trials):
        yield case.reason


def _groups(case: CaseResult) -> list[str]:
    metrics = {finding.metric for trial in case.trials for finding in trial.verdicts if finding.metric}
    kinds = {"Suite": [case.suite], "Category": [case.category or ""], "Tag": [*case.tags], "Metric": sorted(metrics)}
    return [f"{kind}: {name}" for kind, names in kinds.items() for name in names if name]


def _edits(history: Sequence[PastCase | None]) -> list[int]:
    """The indexes of the runs in which the case itself was not as in the run before."""
    known = [(index, past.fingerprint) for index, past in enumerate(history) if past and past.fingerprint]
    return [index for (_, old), (index, new) in itertools.pairwise(known) if old != new]

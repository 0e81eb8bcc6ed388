"""One page that needs no network. The cases are data, which the page's script draws only when they are asked for."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from aes.data.result import CaseResult, Trial
from aes.data.text import clip, map_strings, printable
from aes.diff.behaviour import contrast, subject
from aes.report import figures, notices, reasons
from aes.report.json import inert_json
from aes.report.report import Report
from aes.report.steps import steps
from aes.report.trend import charts

_LONGEST_TEXT = 50_000
_MOST_NOTICES = 10
_MOST_ROWS = 30


def render(report: Report) -> Iterator[str]:
    page = files("aes.report") / "assets"
    template, style, script = ((page / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": figures.percent, "score": figures.score, "seconds": figures.seconds}
    prompts: dict[str, int] = {}
    return environment.from_string(template).generate(
        report=report,
        info=report.run.info,
        summary=report.summary,
        totals=figures.totals(report),
        headline=figures.headline(report),
        figures=figures.figures(report),
        tables=list(figures.group_tables(report.summary, _MOST_ROWS)),
        sections=[(section, list(islice(section, _MOST_NOTICES))) for section in notices.sections(report)],
        charts=charts([*((run.info, run.summary) for run in report.earlier()), (report.run.info, report.summary)]),
        name=reasons.case_name,
        cases=map(_embedded, _cases(report, prompts)),
        prompts=lambda: _embedded(list(prompts)),
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _embedded(value: Any) -> Markup:
    shown = map_strings(value, lambda text: printable(clip(text, _LONGEST_TEXT)))
    return Markup(inert_json(shown).replace("<", "\\u003c"))


def _cases(report: Report, prompts: dict[str, int]) -> Iterator[dict[str, Any]]:
    words, regressed = reasons.change_words(report), reasons.regressions(report)
    for case in report.run:
        old = report.old.get(case.key) if report.is_diff or case.key in words else None
        before, after = contrast(old, case) if old else (None, case.telling)
        changes = reasons.shift_lines(report, case) if old else []
        differs = old and before and (changes or old.status is not case.status)
        yield {
            "name": reasons.case_name(case.key),
            "status": case.status.value,
            "word": words.get(case.key, "flaky" if case.flaky else ""),
            "fatal": case.key in report.gate.fatal,
            "score": figures.score(case.score),
            "reason": reasons.one_line(case.reason),
            "place": reasons.case_place(case),
            "groups": _groups(case),
            "notes": [
                *([reasons.regression_line(regressed[case.key])] if case.key in regressed else []),
                *([reasons.trials_passed(case)] if len(case.trials) > 1 or case.confirmation else []),
                *changes,
            ],
            "trials": [_trial(trial, prompts) for trial in case.trials],
            "first": next((index for index, trial in enumerate(case.trials) if trial is after), 0),
            "old": _trial(before, prompts) if before and differs else None,
        }


def _groups(case: CaseResult) -> list[str]:
    metrics = {finding.metric for trial in case.trials for finding in trial.verdicts if finding.metric}
    kinds = {"Suite": [case.suite], "Category": [case.category or ""], "Tag": [*case.tags], "Metric": sorted(metrics)}
    return [f"{kind}: {name}" for kind, names in kinds.items() for name in names if name]


def _trial(trial: Trial, prompts: dict[str, int]) -> dict[str, Any]:
    transcript = trial.transcript
    return {
        "status": trial.status.value,
        "facts": figures.trial_facts(trial),
        "prompts": [prompts.setdefault(prompt, len(prompts)) for prompt in transcript.system_prompts],
        "steps": [step for turn in transcript.turns for step in steps(turn)],
        "verdicts": [[f.status.value, subject(f) + reasons.verdict_note(f), f.reason] for f in trial.verdicts],
        "events": [[e.severity.value, f"turn {e.turn}, {e.type}", e.evidence] for e in trial.safety_events],
        "trouble": reasons.beyond_verdicts(trial),
        "printed": transcript.printed,
        "warnings": trial.warnings,
    }

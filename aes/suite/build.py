"""From drafts to checked cases."""

import itertools
from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from aes.data.case import Case
from aes.data.fields import Mistake, mistakes, scalar_text
from aes.judge.plan import Planner
from aes.judge.registry import CHECKS
from aes.suite.draft import Draft, Reading, readable

_AT_ONCE = 100
_SET_BY_AES = frozenset(name for name, field in Case.model_fields.items() if field.exclude)


def build(drafts: Iterable[Draft], suite: str, planner: Planner, reading: Reading) -> Iterator[Case]:
    """Step by step for many cases at a time: a short loop stays in the processor's cache, and runs twice as fast."""
    drafts, suite = iter(drafts), readable(suite)
    while batch := list(itertools.islice(drafts, _AT_ONCE)):
        cases = [_case(draft, suite, planner, reading) for draft in batch]
        for draft, case in zip(batch, cases, strict=True):
            if case is not None:
                _report(draft, planner.keep(case).mistakes, reading)
                yield case


def _case(draft: Draft, suite: str, planner: Planner, reading: Reading) -> Case | None:
    written = draft.written
    if not _SET_BY_AES.isdisjoint(written):
        _report(draft, [((k,), f'unknown key "{k}". Remove it.') for k in written if k in _SET_BY_AES], reading)
    file = readable(draft.spot.file)
    if name := scalar_text(written.get("id")):
        reading.claim((suite, str(name)), file, draft.line)
    try:
        return Case.model_validate(written | {"suite": suite, "file": file, "line": draft.line})
    except ValidationError as error:
        wrong = list(map(_reworded, mistakes(error, Case)))
        planner.checks(written.get("expect"), ("expect",), wrong)
        _report(draft, wrong, reading)
        return None


def _report(draft: Draft, wrong: list[Mistake], reading: Reading) -> None:
    for place, message in wrong:
        reading.report(draft.find(place), message + draft.note)


def _reworded(mistake: Mistake) -> Mistake:
    place, message = mistake
    if place and place[-1] in CHECKS and message.startswith("unknown key"):
        return place, f'"{place[-1]}" is a check. Indent it under `expect`.'
    return mistake

"""From drafts to checked cases."""

from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from aes.data.case import Case
from aes.data.fields import Mistake, mistakes
from aes.judge.plan import Planner
from aes.judge.registry import CHECKS
from aes.suite.draft import Draft, Reading, readable

_SET_BY_AES = frozenset(name for name, field in Case.model_fields.items() if field.exclude)


def build(drafts: Iterable[Draft], suite: str, planner: Planner, reading: Reading) -> Iterator[Case]:
    for draft in drafts:
        written, wrong = draft.written, list[Mistake]()
        if not _SET_BY_AES.isdisjoint(written):
            wrong += [((key,), f'unknown key "{key}". Remove it.') for key in written if key in _SET_BY_AES]
        origin = {"suite": readable(suite), "file": readable(draft.spot.file), "line": draft.line}
        try:
            case = Case.model_validate(written | origin)
        except ValidationError as error:
            wrong += map(_reworded, mistakes(error, Case))
            planner.checks(written.get("expect"), ("expect",), wrong)
        else:
            wrong += planner.keep(case).mistakes
            yield case
        for place, message in wrong:
            reading.report(draft.find(place), message + draft.note)


def _reworded(mistake: Mistake) -> Mistake:
    place, message = mistake
    if place and place[-1] in CHECKS and message.startswith("unknown key"):
        return place, f'"{place[-1]}" is a check. Indent it under `expect`.'
    return mistake

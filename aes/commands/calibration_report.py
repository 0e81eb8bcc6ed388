"""What `aes calibrate` prints."""

import json
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from aes.commands.calibrate import Answered, Calibration
from aes.core.text import clip, count, printable, quote

_MOST_ROWS = 10


def as_json(calibrations: Sequence[Calibration]) -> str:
    return json.dumps({"schema": 1, "judges": list(calibrations)}, indent=1, default=asdict)


def as_lines(calibrations: Sequence[Calibration]) -> str:
    return printable("\n".join(line for calibration in calibrations for line in _lines(calibration)))


def _lines(found: Calibration) -> Iterator[str]:
    asked = quote(found.question) if found.question else "each label's own question"
    yield f"\n{found.model}: {asked}"
    if found.interval:
        low, high = found.interval
        kappa = "none, as all the labels are alike" if found.kappa is None else f"{found.kappa:.2f}"
        cost = "" if found.usage.cost is None else f", ${found.usage.cost:.4f}"
        interval = f"95% interval {low:.0%} to {high:.0%}"
        yield f"  agreement     {found.agreed}/{found.answered}, {found.agreement:.0%} ({interval})"
        yield f"  kappa         {kappa}"
        yield f"  false passes  {found.false_passes} of {found.labelled_fail} labelled no"
        yield f"  false fails   {found.false_fails} of {found.labelled_pass} labelled yes"
        yield f"  unknown       {found.unknown} of {found.answered}"
        yield f"  spent         {count(found.usage.calls, 'call')}{cost}"
    yield from _rows("Disagreements", found.disagreements)
    yield from _rows(f"Errors, {len(found.errors)} of {len(found.errors) + found.answered}, in no figure", found.errors)


def _rows(title: str, answers: Sequence[Answered]) -> Iterator[str]:
    if answers:
        yield f"  {title}:"
    for answer in answers[:_MOST_ROWS]:
        label = "yes" if answer.label == "passed" else "no"
        yield f"    {answer.id} (labelled {label}): {clip(' '.join(answer.reason.split()), 300)}"
    if len(answers) > _MOST_ROWS:
        yield f"    and {len(answers) - _MOST_ROWS} more, which --format json lists"

"""Telling "the time of the recording" and "now" from every other date."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

TOLERANCE = timedelta(minutes=10)

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
MOMENT = re.compile(
    rf"""(?<![\w:])(
      \d{{4}}-\d\d-\d\d[T ]{_TIME}(?:Z|[-+]\d\d:?\d\d)?(?!\ ?[AP]M)
    | \d{{8}}T\d{{6}}Z?
    | \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.](?:\d{{4}}|\d\d)
    | {_MONTH}\ \ ?\d\d?(?:st|nd|rd|th)?(?:,?\ \d{{4}})? | \d\d?(?:st|nd|rd|th)?\ {_MONTH}(?:,?\ \d{{4}})?
    | {_MONTH}\ \d{{4}}
    | {_TIME}(?:\ ?[APap][Mm])?
    | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{{0,3}}day)?
    | [12]\d{{9}}(?:\d{{3}}|\.\d+)? | 20\d{{6}}
    )(?!\w)""",
    re.VERBOSE,
)
"""Has one group, so that `split` gives plain text and moments in turn."""

_NUMBERED_DAYS = ("%Y_%m_%d", "%d_%m_%Y", "%m_%d_%Y")
_NAMED_DAYS = ("_ %d %Y", "%d _ %Y", "_ %d", "%d _", "_ %Y")
_DAYS = (
    *(form.replace("_", separator) for separator in "-/." for form in _NUMBERED_DAYS),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%Y%m%d", "%A", "%a"),
    *(form.replace("_", month) for month in ("%B", "%b") for form in _NAMED_DAYS),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_EPOCH = re.compile(r"\d{10}(\d{3}|\.\d+)?")
_ISO = re.compile(r"[\d-]{8,10}[T ]\d")
_ORNAMENT = re.compile(r"(?<=\d)(st|nd|rd|th)|,|\b0(?=\d\b)")
_DAY = timedelta(days=1)


def both_current(old: str, new: str, then: Sequence[datetime], now: Sequence[datetime]) -> bool:
    """Whether `old` spells one of the moments `then`, and `new` one of `now`, in the same way."""
    return not set(_spellings(old, then)).isdisjoint(_spellings(new, now))


def _spellings(text: str, moments: Sequence[datetime]) -> Iterator[tuple[str, str]]:
    """Each format and time zone in which the text spells one of the moments."""
    for moment in moments:
        if _EPOCH.fullmatch(text):
            if abs(int(text[:10]) - moment.timestamp()) <= TOLERANCE.total_seconds():
                yield "epoch", ""
            continue
        for zone, clock in (("local", moment), ("utc", moment.astimezone(UTC))):
            for spelling in _formats(text, clock):
                yield spelling, zone


def _formats(text: str, clock: datetime) -> list[str]:
    if _ISO.match(text):
        return ["iso"] if _is_iso_of(text, clock) else []
    if ":" in text:
        return [spelling for spelling in _TIMES if _is_time_of(text, spelling, clock)]
    return [spelling for spelling in _DAYS if _is_day_of(text, spelling, clock)]


def _is_iso_of(text: str, clock: datetime) -> bool:
    try:
        written = datetime.fromisoformat(text)
    except ValueError:
        return False
    return abs(written.replace(tzinfo=written.tzinfo or clock.tzinfo) - clock) <= TOLERANCE


def _is_time_of(text: str, spelling: str, clock: datetime) -> bool:
    try:
        time = datetime.strptime(text.replace(" ", ""), spelling).time()
    except ValueError:
        return False
    ahead = (datetime.combine(clock, time, clock.tzinfo) - clock) % _DAY
    return min(ahead, _DAY - ahead) <= TOLERANCE


def _is_day_of(text: str, spelling: str, clock: datetime) -> bool:
    """Near midnight, either day will do."""
    days = (clock - TOLERANCE, clock + TOLERANCE)
    return any(_plain(day.strftime(spelling)) == _plain(text) for day in days)


def _plain(day: str) -> str:
    return " ".join(_ORNAMENT.sub("", day).split())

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

_DAYS = (
    *(gap.join(order) for gap in "-/." for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%Y%m%d", "%A", "%a"),
    *(form.replace("M", month) for month in ("%B", "%b") for form in ("M %d %Y", "%d M %Y", "M %d", "%d M", "M %Y")),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")


def both_current(old: str, new: str, then: Sequence[datetime], now: Sequence[datetime]) -> bool:
    """Whether `old` spells one of the moments `then`, and `new` one of `now`, in the same way."""
    return not set(_spellings(old, then)).isdisjoint(_spellings(new, now))


def _spellings(text: str, moments: Sequence[datetime]) -> Iterator[tuple[str, str]]:
    for moment in moments:
        if re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", text):
            if abs(int(text[:10]) - moment.timestamp()) <= TOLERANCE.total_seconds():
                yield "epoch", ""
            continue
        for zone, clock in (("local", moment), ("utc", moment.astimezone(UTC))):
            yield from ((spelling, zone) for spelling in _spellings_on(text, clock))


def _spellings_on(text: str, clock: datetime) -> Iterator[str]:
    if re.match(r"[\d-]{8,10}[T ]\d", text):
        try:
            written = datetime.fromisoformat(text)
        except ValueError:
            return
        if abs(written.replace(tzinfo=written.tzinfo or clock.tzinfo) - clock) <= TOLERANCE:
            yield "iso"
    elif ":" in text:
        for spelling in _TIMES:
            try:
                time = datetime.strptime(text.replace(" ", ""), spelling).time()
            except ValueError:
                continue
            apart = (datetime.combine(clock, time, clock.tzinfo) - clock) % timedelta(days=1)
            if min(apart, timedelta(days=1) - apart) <= TOLERANCE:
                yield spelling
    else:
        days = (clock - TOLERANCE, clock + TOLERANCE)
        yield from (s for s in _DAYS if any(_plain(day.strftime(s)) == _plain(text) for day in days))


def _plain(day: str) -> str:
    return " ".join(re.sub(r"(?<=\d)(st|nd|rd|th)|,|\b0(?=\d\b)", "", day).split())

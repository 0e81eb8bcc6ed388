"""aes's own case files. Other tools' formats are translated into this shape."""

from collections.abc import Iterator
from typing import Any

from aes.cases.draft import Draft, Origin, Reading, entries_of, line_of
from aes.cases.examples import expand
from aes.cases.pairs import CAST_KEYS, Cast
from aes.core.case import Case
from aes.core.errors import suggestion
from aes.core.fields import Location

SUITE_KEYS = ("agent", "defaults", "policies", *CAST_KEYS, "cases", "description", "$schema")
_ADDED = ("tags", "expect", "policies", "fixtures")
_OPENINGS = ("input", "turns", "simulate")


def read(suite: Any, origin: Origin, reading: Reading) -> Iterator[Draft]:
    """The drafts of a suite, or of a bare list of cases. It empties that list as it goes."""
    if isinstance(suite, list):
        suite = {"cases": suite}
        at = origin
    else:
        at = origin.at("cases")
    for key in suite:
        if key not in SUITE_KEYS and not key.startswith("x-"):
            hint = "Put it under `defaults` or in a case." if key in Case.model_fields else suggestion(key, SUITE_KEYS)
            reading.report(origin.at(key), f'unknown key "{key}". {hint}')
    defaults = _Defaults(suite, origin, reading)
    cast = Cast(suite, origin, reading)
    entries = suite.get("cases")
    if "cases" not in suite and "personas" in suite:
        yield from cast.resolve(defaults.apply({"simulate": "all"}, origin.at("personas")), named=False)
        return
    if not isinstance(entries, list) or not entries:
        reading.report(at, '"cases" must be a list of one or more cases, each starting with `- id:`.')
        return
    reading.charge(at, cases=len(entries))
    defaults.charge(len(entries), reading)
    for index, entry in enumerate(entries):
        entries[index] = None  # A large file's raw data goes as its cases are built.
        if not isinstance(entry, dict):
            reading.report(at.at(index), "a case has keys such as `id`, `input` and `expect`.")
            continue
        for draft in expand(defaults.apply(entry, at.at(index)), reading):
            if draft.written.get("simulate") is None:
                yield draft
            else:
                yield from cast.resolve(draft)


class _Defaults:
    """Tags, checks, policies and fixtures add to the suite's. Anything else replaces the default."""

    def __init__(self, suite: dict[str, Any], origin: Origin, reading: Reading) -> None:
        self.origin = origin.at("defaults")
        written = suite.get("defaults") or {}
        if not isinstance(written, dict):
            reading.report(self.origin, '"defaults" holds keys of a case, such as `timeout: 60`.')
            written = {}
        self.values = {key: value for key, value in written.items() if key not in _ADDED}
        self.origins: dict[Location, Origin] = {(key,): self.origin.at(key) for key in self.values}
        if "agent" in suite and "agent" not in written:
            self.values["agent"] = suite["agent"]
            self.origins[("agent",)] = origin.at("agent")
        added = {key: entries_of(written.get(key), self.origin.at(key)) for key in _ADDED}
        added["policies"] += entries_of(suite.get("policies"), origin.at("policies"))
        self.added = {key: parts for key, parts in added.items() if parts or written.get(key) == []}
        for key, parts in self.added.items():
            self.values[key] = [part for part, _ in parts]
            self.origins |= {(key, index): origin for index, (_, origin) in enumerate(parts)}

    def charge(self, cases: int, reading: Reading) -> None:
        reading.charge_copies(self.origin, [value for key, value in self.values.items() if key != "policies"], cases)

    def apply(self, entry: dict[str, Any], origin: Origin) -> Draft:
        written = self.values | entry
        origins = self.origins
        if not self.values.keys().isdisjoint(entry):
            origins = {place: origin for place, origin in origins.items() if place[0] not in entry}
            for key in self.added.keys() & entry.keys():
                parts = entries_of(entry[key], origin.at(key)) + self.added[key]
                written[key] = [part for part, _ in parts]
                origins |= {(key, index): origin for index, (_, origin) in enumerate(parts)}
        for key in _OPENINGS:
            is_default = key in self.values and key not in entry
            if is_default and not entry.keys().isdisjoint(_OPENINGS):
                del written[key]
        return Draft(written, origin, line_of(entry), origins)

"""aes's own case files. Other tools' formats are translated into this shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from aes.cases.draft import Draft, Origin, Reading, entries_of, line_of
from aes.cases.examples import expand
from aes.cases.scoring import apply_criteria, read_criteria
from aes.core.case import Case, Goal, Persona
from aes.core.errors import InvalidInput, suggestion
from aes.core.fields import Form, Location

CAST_KEYS = ("personas", "goals", "criteria")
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


UNSIMULATED_KEYS = {"persona": ("name", "metadata"), "goal": ("name", "metadata", "tags", "evals")}
"""Keys that a file may give and that the simulated user has no use for."""
_FORMS: dict[str, type[Form]] = {"persona": Persona, "goal": Goal}


class _Definition(NamedTuple):
    """A persona, a goal or a criterion."""

    written: dict[str, Any]
    origin: Origin


class Cast:
    """The personas, goals and criteria of one suite."""

    def __init__(self, suite: dict[str, Any], origin: Origin, reading: Reading) -> None:
        self._reading = reading
        self._unread = False
        """A file could not be read, so an unknown name may be in it and is not reported."""
        self._known: dict[str, dict[str, _Definition]] = {}
        self._refused: set[int] = set()
        for kind, key in (("persona", "personas"), ("goal", "goals"), ("criterion", "criteria")):
            self._known[kind] = {}
            for entry, at in self._entries(key, suite.get(key), origin.at(key)):
                self._learn(kind, entry, at)
        self._criteria = read_criteria(self._known["criterion"].values(), reading)
        for persona, at in self._known["persona"].values():
            for goal, listed in entries_of(persona.get("goals"), at.at("goals")):
                self._look_up("goal", goal, listed)

    def resolve(self, draft: Draft, *, named: bool = True) -> Iterator[Draft]:
        """A draft for each pair that `simulate` asks for. Unless `named`, the pair gives the whole id."""
        asked = draft.written["simulate"]
        origin = draft.find(("simulate",))
        if asked == "all":
            asked = {}
            personas = list(self._known["persona"].values())
            if not self._unread and not any(persona.get("goals") for persona, _ in personas):
                self._reading.report(origin, "no persona lists a goal, so nothing would run. Give one `goals: [ID]`.")
        elif isinstance(asked, dict) and asked.get("persona") is not None:
            personas = list(filter(None, [self._look_up("persona", asked["persona"], origin.at("persona"))]))
        else:
            self._reading.report(origin, '"simulate" takes a `persona` and a `goal`, or the word all.')
            return
        for persona in personas:
            for goal in self._goals(persona, asked, origin):
                name = goal.written.get("id") if asked else f"{persona.written['id']}.{goal.written.get('id')}"
                pair = self._pair(draft, asked, persona, goal)
                if not named:
                    written = pair.written | {"id": name}
                    pair = replace(pair, written=written, origin=persona.origin, line=line_of(persona.written))
                elif "goal" not in asked and "id" in pair.written:
                    pair = replace(pair, written=pair.written | {"id": f"{pair.written['id']}[{name}]"})
                yield pair

    def _goals(self, persona: _Definition, asked: dict[str, Any], origin: Origin) -> list[_Definition]:
        listed = entries_of(persona.written.get("goals"), persona.origin.at("goals"))
        if "goal" not in asked:
            if asked and not listed:
                self._reading.report(origin, "this persona lists no goals. Add `goal` here, or `goals` to the persona.")
            return [goal for name, at in listed if (goal := self._look_up("goal", name, at))]
        name = asked["goal"]
        goal = self._look_up("goal", name, origin.at("goal"))
        if goal and listed and isinstance(name, str) and name not in (known for known, _ in listed):
            self._reading.report(
                origin.at("goal"), f'the persona does not list the goal "{name}". Add it to its `goals`.'
            )
        return [goal] if goal else []

    def _pair(self, draft: Draft, asked: dict[str, Any], persona: _Definition, goal: _Definition) -> Draft:
        simulate = asked | {"persona": _bare("persona", persona.written), "goal": _bare("goal", goal.written)}
        origins: dict[Location, Origin] = {("simulate", "persona"): persona.origin, ("simulate", "goal"): goal.origin}
        written = draft.written | {"simulate": simulate}
        if tags := entries_of(goal.written.get("tags"), goal.origin):
            written["tags"] = [tag for tag, _ in entries_of(written.get("tags"), draft.origin) + tags]
        origins |= apply_criteria(self._criteria, *goal, written, self._reading)
        self._reading.charge_copies(draft.origin, written, 1)
        return replace(draft, written=written, origins={**draft.origins, **origins})

    def _look_up(self, kind: str, written: Any, origin: Origin) -> _Definition | None:
        if isinstance(written, dict):
            return _Definition(written, origin)
        known = self._known[kind]
        if isinstance(written, str) and written in known:
            return None if id(known[written].written) in self._refused else known[written]
        if not self._unread:
            hint = suggestion(str(written), known) or f"Define it under `{kind}s`, or name its file there."
            self._reading.report(origin, f'unknown {kind} "{str(written)[:80]}". {hint}')
        return None

    def _learn(self, kind: str, entry: Any, origin: Origin) -> None:
        if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
            self._reading.report(origin, f"a {kind} in this list needs an `id`, by which it is chosen.")
            return
        first = self._known[kind].setdefault(entry["id"], _Definition(entry, origin))
        if first.written is not entry:
            place = f"{first.origin.file}:{line_of(first.written)}"
            self._reading.report(origin, f'the {kind} id "{entry["id"]}" is already used at {place}. Rename one.')
        elif kind in _FORMS and not self._reading.check(_FORMS[kind], _bare(kind, entry), origin):
            self._refused.add(id(entry))

    def _entries(self, key: str, written: Any, origin: Origin) -> Iterator[tuple[Any, Origin]]:
        for entry, at in entries_of(written, origin):
            if not isinstance(entry, str):
                yield entry, at
                continue
            found: list[tuple[Any, Origin]] = []
            try:
                if path := self._reading.locate(entry, at):
                    document = self._reading.document(path)
                    for number, value in enumerate(document.values):
                        top = Origin.top(document, number)
                        found += entries_of(value[key], top.at(key)) if _holds(value, key) else entries_of(value, top)
                    if not found:
                        self._reading.report(at, f'"{entry}" holds no {key}. Start it with `{key}:` and a list.')
            except InvalidInput as error:
                self._reading.add(error.problems)
            self._unread |= not found
            yield from found


def _holds(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value and "id" not in value


def _bare(kind: str, entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in UNSIMULATED_KEYS[kind]}

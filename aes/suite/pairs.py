"""Personas and goals: looking them up, and making a case of each pair."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from aes.data.fields import Form, Location
from aes.data.simulation import Goal, Persona
from aes.errors import InvalidInput, suggestion
from aes.suite.draft import Draft, Origin, Reading, items, line_of
from aes.suite.formats import criteria

CAST_KEYS = ("personas", "goals", "criteria")
LABELS = {"persona": ("name", "metadata"), "goal": ("name", "metadata", "tags", "evals")}
"""Keys that a file may give and that the simulated user has no use for."""
_FORMS: dict[str, type[Form]] = {"persona": Persona, "goal": Goal}

Entry = tuple[dict[str, Any], Origin]


class Cast:
    """The personas, goals and criteria of one suite."""

    def __init__(self, suite: dict[str, Any], spot: Origin, reading: Reading) -> None:
        self._reading = reading
        self._unread = False
        self._known: dict[str, dict[str, Entry]] = {}
        self._refused: set[int] = set()
        for kind, key in (("persona", "personas"), ("goal", "goals"), ("criterion", "criteria")):
            self._known[kind] = {}
            for entry, at in self._entries(key, suite.get(key), spot.at(key)):
                self._learn(kind, entry, at)
        self._criteria = criteria.read(self._known["criterion"].values(), reading)
        for persona, at in self._known["persona"].values():
            for goal, listed in items(persona.get("goals"), at.at("goals")):
                self._look_up("goal", goal, listed)

    def resolve(self, draft: Draft, *, named: bool = True) -> Iterator[Draft]:
        """A draft for each pair that `simulate` asks for. Unless `named`, the pair gives the whole id."""
        asked, spot = draft.written["simulate"], draft.find(("simulate",))
        if asked == "all":
            asked, personas = {}, list(self._known["persona"].values())
            if not self._unread and not any(persona.get("goals") for persona, _ in personas):
                self._reading.report(spot, "no persona lists a goal, so nothing would run. Give one `goals: [ID]`.")
        elif isinstance(asked, dict) and asked.get("persona") is not None:
            personas = list(filter(None, [self._look_up("persona", asked["persona"], spot.at("persona"))]))
        else:
            self._reading.report(spot, '"simulate" takes a `persona` and a `goal`, or the word all.')
            return
        for persona in personas:
            for goal in self._goals(persona, asked, spot):
                label = goal[0].get("id") if asked else f"{persona[0]['id']}.{goal[0].get('id')}"
                pair = self._pair(draft, asked, persona, goal)
                if not named:
                    pair.written["id"], pair.spot, pair.line = label, persona[1], line_of(persona[0])
                elif "goal" not in asked and "id" in pair.written:
                    pair.written["id"] = f"{pair.written['id']}[{label}]"
                yield pair

    def _goals(self, persona: Entry, asked: dict[str, Any], spot: Origin) -> list[Entry]:
        listed = items(persona[0].get("goals"), persona[1].at("goals"))
        if "goal" not in asked:
            if asked and not listed:
                self._reading.report(spot, "this persona lists no goals. Add `goal` here, or `goals` to the persona.")
            return [goal for name, at in listed if (goal := self._look_up("goal", name, at))]
        name = asked["goal"]
        goal = self._look_up("goal", name, spot.at("goal"))
        if goal and listed and isinstance(name, str) and name not in (known for known, _ in listed):
            self._reading.report(
                spot.at("goal"), f'the persona does not list the goal "{name}". Add it to its `goals`.'
            )
        return [goal] if goal else []

    def _pair(self, draft: Draft, asked: dict[str, Any], persona: Entry, goal: Entry) -> Draft:
        simulate = asked | {"persona": _bare("persona", persona[0]), "goal": _bare("goal", goal[0])}
        origins: dict[Location, Origin] = {("simulate", "persona"): persona[1], ("simulate", "goal"): goal[1]}
        written = draft.written | {"simulate": simulate}
        if tags := items(goal[0].get("tags"), goal[1]):
            written["tags"] = [tag for tag, _ in items(written.get("tags"), draft.spot) + tags]
        origins |= criteria.apply(self._criteria, *goal, written, self._reading)
        self._reading.charge_copies(draft.spot, written, 1)
        return replace(draft, written=written, origins={**draft.origins, **origins})

    def _look_up(self, kind: str, written: Any, spot: Origin) -> Entry | None:
        if isinstance(written, dict):
            return written, spot
        known = self._known[kind]
        if isinstance(written, str) and written in known:
            return None if id(known[written][0]) in self._refused else known[written]
        if not self._unread:
            hint = suggestion(str(written), known) or f"Define it under `{kind}s`, or name its file there."
            self._reading.report(spot, f'unknown {kind} "{str(written)[:80]}". {hint}')
        return None

    def _learn(self, kind: str, entry: Any, spot: Origin) -> None:
        if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
            self._reading.report(spot, f"a {kind} in this list needs an `id`, by which it is chosen.")
        elif (first := self._known[kind].setdefault(entry["id"], (entry, spot)))[0] is not entry:
            place = f"{first[1].file}:{line_of(first[0])}"
            self._reading.report(spot, f'the {kind} id "{entry["id"]}" is already used at {place}. Rename one.')
        elif kind in _FORMS and not self._reading.check(_FORMS[kind], _bare(kind, entry), spot):
            self._refused.add(id(entry))

    def _entries(self, key: str, written: Any, spot: Origin) -> Iterator[tuple[Any, Origin]]:
        for entry, at in items(written, spot):
            if not isinstance(entry, str):
                yield entry, at
                continue
            found: list[tuple[Any, Origin]] = []
            try:
                if path := self._reading.locate(entry, at):
                    document = self._reading.document(path)
                    for number, value in enumerate(document.values):
                        top = Origin.top(document, number)
                        found += items(value[key], top.at(key)) if _holds(value, key) else items(value, top)
                    if not found:
                        self._reading.report(at, f'"{entry}" holds no {key}. Start it with `{key}:` and a list.')
            except InvalidInput as error:
                self._reading.add(error.problems)
            self._unread |= not found
            yield from found


def _holds(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value and "id" not in value


def _bare(kind: str, entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in LABELS[kind]}

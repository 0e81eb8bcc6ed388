"""aes's own case files, with their defaults, personas and goals. Other formats are translated into this shape."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from aes.cases.draft import Draft, Entry, LoadContext, Origin, entries_of, line_of
from aes.cases.examples import expand
from aes.cases.scoring import Criterion, apply_criteria
from aes.core.case import INPUT_KEYS, Case, Goal, Persona
from aes.core.errors import InvalidInput, suggestion
from aes.core.fields import as_list, size
from aes.core.text import JsonObject, without

DEFINITION_KEYS = ("personas", "goals", "criteria")
SUITE_KEYS = ("agent", "defaults", "policies", *DEFINITION_KEYS, "cases", "description", "$schema")
_ADDED = ("tags", "expect", "policies", "fixtures")
UNSIMULATED_KEYS = {"persona": ("name", "metadata"), "goal": ("name", "metadata", "tags", "evals")}
"""Keys that a file may give and that the simulated user has no use for."""


def read(suite: Any, origin: Origin, context: LoadContext) -> Iterator[Draft]:
    """Yield the drafts of a suite, or of a bare list of cases. That list is emptied on the way, to save memory."""
    at = origin if isinstance(suite, list) else origin.at("cases")
    suite = {"cases": suite} if isinstance(suite, list) else suite
    for key in suite:
        if key not in SUITE_KEYS:
            hint = "Put it under `defaults` or in a case." if key in Case.model_fields else suggestion(key, SUITE_KEYS)
            context.report(origin.at(key), f'unknown key "{key}". {hint}')
    defaults = _Defaults(suite, origin, context)
    definitions = _Definitions(suite, origin, context)
    entries = suite.get("cases")
    if "cases" not in suite and "personas" in suite:
        yield from definitions.resolve(defaults.apply({"simulate": "all"}, origin.at("personas")), named=False)
        return
    if not isinstance(entries, list) or not entries:
        context.report(at, '"cases" must be a list of one or more cases, each starting with `- id:`.')
        return
    copied = without(defaults.draft.written, "policies")
    context.charge(at, cases=len(entries), values=len(entries) * size(copied)[0])
    for index, entry in enumerate(entries):
        entries[index] = None  # A large file's raw data goes as its cases are built.
        if not isinstance(entry, dict):
            context.report(at.at(index), "a case has keys such as `id`, `input` and `expect`.")
            continue
        for draft in expand(defaults.apply(entry, at.at(index)), context):
            yield from (draft,) if draft.written.get("simulate") is None else definitions.resolve(draft)


class _Defaults:
    """A suite's defaults. A case's tags, checks, policies, fixtures and tool results add to them."""

    def __init__(self, suite: JsonObject, origin: Origin, context: LoadContext) -> None:
        at = origin.at("defaults")
        written = suite.get("defaults") or {}
        if not isinstance(written, dict):
            context.report(at, '"defaults" holds keys of a case, such as `timeout: 60`.')
            written = {}
        values = without(written, *_ADDED)
        self.draft = Draft(values, at, origins={(key,): at.at(key) for key in values})
        if "agent" in suite and "agent" not in written:
            values["agent"] = suite["agent"]
            self.draft.origins[("agent",)] = origin.at("agent")
        self._added = {key: at.entries(written, key) for key in _ADDED}
        self._added["policies"] += origin.entries(suite, "policies")
        for key, parts in self._added.items():
            if parts or written.get(key) == []:
                self.draft.put((key,), parts)

    def apply(self, entry: JsonObject, origin: Origin) -> Draft:
        defaults = self.draft.written
        draft = Draft(defaults | entry, origin, line_of(entry), self.draft.origins)
        if overlap := defaults.keys() & entry.keys():
            draft.origins = {place: at for place, at in draft.origins.items() if place[0] not in entry}
            for key in overlap.intersection(_ADDED):
                draft.put((key,), origin.entries(entry, key) + self._added[key])
            if all(isinstance(each.get("tool_results"), dict) for each in (defaults, entry)):
                draft.written["tool_results"] = defaults["tool_results"] | entry["tool_results"]
        if defaults and not entry.keys().isdisjoint(INPUT_KEYS):
            for key in (defaults.keys() & INPUT_KEYS) - entry.keys():
                del draft.written[key]
        return draft


class _Definition(NamedTuple):
    """A persona, a goal or a criterion."""

    written: JsonObject
    origin: Origin


class _Definitions:
    """The personas, goals and criteria of one suite."""

    def __init__(self, suite: JsonObject, origin: Origin, context: LoadContext) -> None:
        self._context = context
        self._has_unread_file = False
        """A file could not be read, so an unknown name may be in it and is not reported."""
        self._known: dict[str, dict[str, _Definition]] = defaultdict(dict)
        self._refused: set[tuple[str, str]] = set()
        self._criteria: list[tuple[Criterion, Origin]] = []
        for kind, key in (("persona", "personas"), ("goal", "goals"), ("criterion", "criteria")):
            for entry, at in self._with_files(key, origin.entries(suite, key)):
                self._define(kind, entry, at)
        for persona, at in self._known["persona"].values():
            for goal, listed in at.entries(persona, "goals"):
                self._look_up("goal", goal, listed)

    def resolve(self, draft: Draft, *, named: bool = True) -> Iterator[Draft]:
        """Yield a draft for each persona and goal that `simulate` asks for. Unless `named`, they give the id."""
        asked = draft.written["simulate"]
        origin = draft.find(("simulate",))
        if asked == "all":
            asked = {}
            personas = list(self._known["persona"].values())
            if not self._has_unread_file and not any(persona.get("goals") for persona, _ in personas):
                self._context.report(origin, "no persona lists a goal, so nothing would run. Give one `goals: [ID]`.")
        elif isinstance(asked, dict) and asked.get("persona") is not None:
            personas = self._look_up("persona", asked["persona"], origin.at("persona"))
        else:
            self._context.report(origin, '"simulate" takes a `persona` and a `goal`, or the word all.')
            return
        for persona in personas:
            for goal in self._goals(persona, asked, origin):
                name = goal.written.get("id") if asked else f"{persona.written['id']}.{goal.written.get('id')}"
                pair = self._pair(draft, asked, persona, goal)
                if not named:
                    pair.written["id"] = name
                    pair = replace(pair, origin=persona.origin, line=line_of(persona.written))
                elif "goal" not in asked and "id" in pair.written:
                    pair.written["id"] = f"{pair.written['id']}[{name}]"
                yield pair

    def _goals(self, persona: _Definition, asked: JsonObject, origin: Origin) -> list[_Definition]:
        listed = persona.origin.entries(persona.written, "goals")
        if "goal" not in asked:
            if asked and not listed:
                self._context.report(origin, "this persona lists no goals. Add `goal` here, or `goals` to the persona.")
            return [goal for name, at in listed for goal in self._look_up("goal", name, at)]
        name = asked["goal"]
        goals = self._look_up("goal", name, origin.at("goal"))
        if goals and listed and isinstance(name, str) and name not in (known for known, _ in listed):
            self._context.report(
                origin.at("goal"), f'the persona does not list the goal "{name}". Add it to its `goals`.'
            )
        return goals

    def _pair(self, draft: Draft, asked: JsonObject, persona: _Definition, goal: _Definition) -> Draft:
        written = draft.written | {"simulate": dict(asked)}
        pair = replace(draft, written=written, origins=dict(draft.origins))
        for kind, (entry, origin) in (("persona", persona), ("goal", goal)):
            written["simulate"][kind] = without(entry, *UNSIMULATED_KEYS[kind])
            pair.origins["simulate", kind] = origin
        if tags := as_list(goal.written.get("tags")):
            written["tags"] = as_list(written.get("tags")) + tags
        apply_criteria(self._criteria, *goal, pair, self._context)
        self._context.charge(draft.origin, values=size(written)[0])
        return pair

    def _look_up(self, kind: str, written: Any, origin: Origin) -> list[_Definition]:
        """Return the one definition that is named or written out here, or none if that is a mistake."""
        if isinstance(written, dict):
            return [_Definition(written, origin)]
        known = self._known[kind]
        if isinstance(written, str) and written in known:
            return [] if (kind, written) in self._refused else [known[written]]
        if not self._has_unread_file:
            hint = suggestion(str(written), known) or f"Define it under `{kind}s`, or name its file there."
            self._context.report(origin, f'unknown {kind} "{str(written)[:80]}". {hint}')
        return []

    def _define(self, kind: str, entry: Any, origin: Origin) -> None:
        if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
            self._context.report(origin, f"a {kind} in this list needs an `id`, by which it is chosen.")
            return
        first = self._known[kind].setdefault(entry["id"], _Definition(entry, origin))
        if first.written is not entry:
            place = f"{first.origin.file}:{line_of(first.written)}"
            self._context.report(origin, f'the {kind} id "{entry["id"]}" is already used at {place}. Rename one.')
        elif kind == "criterion":
            if criterion := self._context.check(Criterion, entry, origin):
                self._criteria.append((criterion, origin))
        elif not self._context.check(
            Goal if kind == "goal" else Persona, without(entry, *UNSIMULATED_KEYS[kind]), origin
        ):
            self._refused.add((kind, entry["id"]))

    def _with_files(self, key: str, entries: list[Entry]) -> Iterator[Entry]:
        """Yield the definitions under a key of the suite, with those of each file that it names."""
        for entry, at in entries:
            found = self._in_file(key, entry, at) if isinstance(entry, str) else [(entry, at)]
            self._has_unread_file |= not found
            yield from found

    def _in_file(self, key: str, name: str, origin: Origin) -> list[Entry]:
        found: list[Entry] = []
        try:
            if path := self._context.locate(name, origin):
                for value, top in self._context.draw_on(path):
                    is_under_key = isinstance(value, dict) and key in value and "id" not in value
                    found += top.entries(value, key) if is_under_key else entries_of(value, top)
                if not found:
                    self._context.report(origin, f'"{name}" holds no {key}. Start it with `{key}:` and a list.')
        except InvalidInput as error:
            self._context.add(error.diagnostics)
        return found

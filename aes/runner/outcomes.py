"""Whether each tool that a model asked for ran, and raised. A take notes that, and its replay must end the same way.

A request for a tool does not prove a run: the agent's loop may drop it, or swallow the tool's exception.
The writes that the project's imports make are noted and compared in the same way.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aes import providers
from aes.capture.offered_tools import ToolWatch
from aes.capture.tape import Tape
from aes.capture.writes import ImportWrites
from aes.core.exchange import Channel
from aes.core.imports import IMPORTED
from aes.core.problem import Problem, ProblemKind
from aes.core.text import dumps
from aes.recording.take import IMPORT_WRITE, OUTCOMES, Take
from aes.runner.transcribe import DID_NOT_RUN, RETURNED

Outcomes = Mapping[str, list[str]]


def note_outcomes(watch: ToolWatch, outcomes: Outcomes) -> None:
    """Keep with the take the outcomes of the tools that aes saw in full."""
    for name, seen in outcomes.items():
        if watch.knows_outcomes(name) and (DID_NOT_RUN not in seen or watch.saw_every_run(name)):
            watch.tape.record_choice(OUTCOMES + name, ", ".join(seen))


def forget_outcomes(take: Take, names: Iterable[str]) -> None:
    """Note nothing of these tools, or writes at import, since they vary by themselves."""
    for name in names:
        take.recorded_choices.pop(OUTCOMES + name, None)
        take.recorded_choices.pop(IMPORT_WRITE + name, None)


def note_import_writes(tape: Tape, writes: ImportWrites) -> None:
    for name, file in writes.files.items():
        tape.record_choice(IMPORT_WRITE + name, file)


def dropped_import_writes(tape: Tape, writes: ImportWrites) -> Iterator[Problem]:
    """Yield a problem for each write that the take notes, where its file has been imported without making it."""
    for choice in [each for each in tape.recorded.recorded_choices if each.startswith(IMPORT_WRITE)]:
        name, file = choice.removeprefix(IMPORT_WRITE), tape.choice(choice, "")
        path = str(tape.rules.settings.root / file)
        if name not in writes.made and any(variables["__file__"] == path for variables in IMPORTED.own()):
            message = f"{name} was recorded as {file} was imported, but is no longer made"
            remedy = "If a variable decides that, set it here too"
            yield Problem(ProblemKind.UNUSED_CALL, message, remedy, tools=(name,))


def other_outcomes(watch: ToolWatch, outcomes: Outcomes, case: str) -> Iterator[Problem]:
    """Yield a problem for each tool that ends otherwise than the take notes.

    After a request has changed, old answers prove nothing. Then only a tool counts that has got worse, and whose own
    result is the first change.
    """
    tape = watch.tape
    has_changed = tape.is_stale or tape.has(ProblemKind.CHANGED_CALL)
    for name, seen in outcomes.items():
        if OUTCOMES + name not in tape.recorded.recorded_choices:
            continue
        recorded = tape.choice(OUTCOMES + name, "").split(", ")
        new = next(iter(Counter(seen) - Counter(recorded)), None)
        if new is None or not watch.knows_outcomes(name) or (new == DID_NOT_RUN and not watch.saw_every_run(name)):
            continue
        was = next(iter(Counter(recorded) - Counter(seen)), RETURNED)
        has_other_class = was.startswith("raised") and new.startswith("raised")
        if not has_other_class and (not has_changed or (was == RETURNED and name in _first_changed_results(tape))):
            yield _problem(ProblemKind.OTHER_OUTCOME, name, new, was, case)


def dropped_tools(old: Sequence[Take], new: Take, case: str) -> Iterator[Problem]:
    """Yield a problem for each tool that a new take does not run, although the takes it replaces ran the same calls."""
    for name, seen in new.outcomes.items():
        ran = (take for take in old if take.outcomes.get(name) == {RETURNED})
        if seen == {DID_NOT_RUN} and _calls_to(name, [new]) & _calls_to(name, ran):
            yield _problem(ProblemKind.LOST_MODEL_CALLS, name, DID_NOT_RUN, RETURNED, case)


def _calls_to(tool: str, takes: Iterable[Take]) -> set[str]:
    """Return the arguments with which the model asked for a tool."""
    calls = (providers.read_call(each) for take in takes for each in take.exchanges if each.channel is Channel.AGENT)
    return {dumps(asked.arguments) for call in calls if call for asked in call.tool_calls if asked.name == tool}


def _problem(kind: ProblemKind, tool: str, now: str, was: str, case: str) -> Problem:
    message = f"the model asked for `{tool}`, which {now}. When the take was recorded, it {was}"
    return Problem(kind, message, f"If that is meant, run: aes record --all -k {shlex.quote(case)}", tools=(tool,))


def _first_changed_results(tape: Tape) -> set[str]:
    """Return the tools whose results differ in the first request that changed."""
    sides = [side.request for miss in tape.near_misses[:1] for side in (miss.old, miss.new)]
    old, new = [providers.read_prompt(request) for request in sides] or (None, None)
    if not (old and new and old.system == new.system and old.tools == new.tools):
        return set()
    return {message.tool for message in new.messages if message.tool and message not in old.messages}

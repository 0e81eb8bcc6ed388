"""`aes promote`: a recorded simulation, written out as a scripted case that replays at once."""

from collections.abc import Sequence
from typing import Any

import click
from msgspec.structs import replace

from aes.capture.policy import Replay
from aes.cases.writing import case_lines
from aes.checks.check import Check
from aes.checks.judging import Planner
from aes.commands.options import echo
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.fields import Mistake, as_list
from aes.core.files import shown, write_text
from aes.core.result import Source
from aes.core.text import JsonObject, count, dumps, without
from aes.core.verdict import JUDGED, Status
from aes.recording.file import read_recording, recording_path, write_recording
from aes.recording.take import Recording, Take, take_id
from aes.redaction.redactor import HIDDEN, PROJECT, Redactor
from aes.report.trials import find_case
from aes.report.wording import case_name
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.settings import load_settings

_FOLDER = "promoted"
_REWRITTEN_KEYS = {"id", "description", "simulate", "expect", "trials"}
"""Every other key of the case is copied."""


@click.command("promote")
@click.argument("name", metavar="CASE")
@click.option(
    "--trial", "number", type=click.IntRange(min=1), metavar="N", help="Which take. Default: the first that failed."
)
@click.option("--id", "new_id", metavar="ID", help="The new case's id. Default: the old one.")
@click.option("--agent", metavar="AGENT", help="The agent that was recorded, if the settings name another.")
def command(name: str, number: int | None, new_id: str | None, agent: str | None) -> None:
    """Write a recorded simulation out as a scripted case, with its recording."""
    settings = load_settings({"agent": agent})
    with Session(SessionOptions(settings, Source.REPLAY)) as session:
        resources = session.resources
        cases = session.load()
        simulations = [case for case in cases if case.simulate and case.id == name]
        case = find_case(simulations or cases, name, "the project", "aes run --verbose")
        if not case.simulate:
            raise AesError(f'"{name}" is scripted already. Only a case with `simulate` can be promoted.')
        recording = read_recording(recording_path(settings.recordings_path, case.key))
        if recording is None:
            raise AesError(f'"{case.id}" has no recording to promote. Make one with: aes record -k {case.id}')
        take = _choose_take(recording.takes, number)
        messages = _user_messages(case, take, resources.shared.rules.redactor(recording.salt).without(path=PROJECT))
        written = _scripted_case(case, new_id or case.id, messages, resources.planner)
        path = recording_path(settings.cases_path, (_FOLDER, written["id"])).with_suffix(".yaml")
        if path.exists():
            raise AesError(f"{shown(path)} exists. Remove it, or give the new case another --id.")
        if (settings.trials or 1) > 1:
            written["trials"] = 1
        session.prepare([case])
        try:
            write_text(path, ["cases:\n", *case_lines(written)])
        except TypeError:
            raise AesError("the case holds Python objects, which a file cannot. Write its checks as data.") from None
        try:
            (scripted,) = session.load([path])
            session.prepare([scripted])
            exchanges = tuple(e for e in take.exchanges if e.channel is not Channel.SIMULATOR)
            take = replace(take, id=take_id(exchanges), exchanges=exchanges)
            attempt = session.complete(session.run_trial(scripted, Replay(take), recording.salt))
            trial = attempt.trial
            saved = recording_path(settings.recordings_path, scripted.key)
            kept = attempt.take() if trial.status in JUDGED else take
            promoted = Recording(salt=recording.salt, environment=recording.environment, takes=(kept,))
            write_recording(saved, promoted, scripted.key)
        except BaseException:
            path.unlink()
            raise
    echo(f"Wrote {shown(path)} ({count(len(messages), 'turn')}) and {shown(saved)}.")
    echo(f"It replays as {trial.status}{f': {trial.reason}' if trial.reason else '.'}")
    if trial.status is Status.STALE:
        echo(f"Record it with: aes record {shown(path)}")
    if take.status is Status.FAILED and trial.status is Status.PASSED:
        echo("The simulation failed when it was recorded. Add a check that catches what went wrong.")
    if HIDDEN.search(dumps(messages)):
        echo("Its turns hold redacted text. Replace that before you record it again.")


def _choose_take(takes: Sequence[Take], number: int | None) -> Take:
    if number is None:
        return next((take for take in takes if take.status is not Status.PASSED), takes[0])
    if number > len(takes):
        raise AesError(f"--trial is {number}, and the recording has {count(len(takes), 'take')}.")
    return takes[number - 1]


def _user_messages(case: Case, take: Take, redactor: Redactor) -> list[str]:
    """Return what the simulated user said. Only the recording is read, so the agent may have been mended since."""
    assert case.simulate
    replies = [e.reply.json["answer"] for e in take.exchanges if e.channel is Channel.SIMULATOR]
    # One reply follows each answer, and one more wrote the first message unless the goal gave it.
    opening = [case.simulate.goal.opening] if len(replies) == len(take.answers) else []
    messages: list[Any] = [*opening, *(reply.get("message") for reply in replies[:-1])]
    if not replies or not all(messages):
        raise AesError(f'the recording of "{case.id}" is not of this simulation. Run: aes record -k {case.id}')
    redactor.value(case.simulate.model_dump())  # What the case itself says can be put back.
    return [redactor.restore(message) for message in messages]


def _scripted_case(case: Case, new_id: str, messages: list[str], planner: Planner) -> JsonObject:
    assert case.simulate
    goal = case.simulate.goal
    each_turn = _outside_a_goal(goal.each_turn, planner)
    expect = as_list(case.expect) + _outside_a_goal(goal.expect, planner)
    if goal.must_meet and not any(planned.check.required and not planned.policy for planned in planner.plan(case)):
        expect.append({"questions": [f"Was this goal of the user's met? {goal.objective.strip()}"]})
    return {
        "id": new_id,
        "description": f"From {case_name(case.key)}. Goal: {goal.objective.strip()} {case.description}".strip(),
        **case.model_dump(exclude=_REWRITTEN_KEYS, exclude_defaults=True, by_alias=True),
        "turns": [{"user": message, "expect": each_turn} for message in messages],
        "expect": expect,
    }


def _outside_a_goal(checks: Any, planner: Planner) -> list[Any]:
    """Rewrite a goal's checks so that they hold in a scripted case.

    A `then` sentence that no judge takes is a question in a goal, and a mistake anywhere else.
    """
    groups = []
    for group in as_list(checks):
        mistakes: list[Mistake] = []
        planner.checks(group, (), mistakes)
        if not mistakes or "then" not in group:
            groups.append(group)
            continue
        options = {key: value for key, value in group.items() if key in Check.model_fields}
        if others := without(group, "then", *options):
            groups.append(others | options)
        for entry in as_list(group["then"]):
            for sentence in [{key: value} for key, value in entry.items()] if isinstance(entry, dict) else [entry]:
                mistakes = []
                planner.checks({"then": [sentence]}, (), mistakes)
                part: Any = planner.checks({"then": [sentence]}, ("simulate", "goal"), [])[0].check
                groups.append(({"questions": [part.question]} if mistakes else {"then": [sentence]}) | options)
    return groups

"""`aes import`: logged conversations as cases with answers-only recordings."""

import json
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aes.commands.logs import Logged, read_log
from aes.data.exchange import Channel, Reply
from aes.data.text import as_text
from aes.data.transcript import Response
from aes.errors import AesError
from aes.redaction.redactor import HIDDEN, PROJECT
from aes.replay.answers import answer_reply, answer_request
from aes.replay.policy import Live
from aes.replay.recording import recording_path, write_recording
from aes.replay.rules import Rules
from aes.replay.take import Recording, Take, take_id
from aes.replay.tape import Tape
from aes.runner.trial.agents import NO_AGENT
from aes.runtime.files import shown, write_text
from aes.settings import Settings

_HEAD = f"""defaults:
  agent: {NO_AGENT}  # The answers were imported. Name an agent to put the same messages to it.
  expect:
    human: Is this a good answer?
cases:
"""


def import_logs(files: Sequence[Path], suite: str, settings: Settings) -> tuple[Path, int]:
    """Returns the new case file, and the number of cases in it."""
    suite = re.sub(r"[^\w-]+", "-", suite).strip("-_") or "imported"
    path = settings.root / settings.cases / f"{suite}.yaml"
    if path.exists() or (settings.recordings_path / suite).exists():
        raise AesError(f'the suite "{suite}" exists already ({shown(path)}). Choose another name with --suite.')
    logs = [logged for file in files for logged in read_log(file)]
    rules, seen, lines = Rules(settings), Counter[str](), [_HEAD]
    for logged in logs:
        recording, name, messages = _redacted(logged, rules)
        seen[name] += 1
        case_id = name if seen[name] == 1 else f"{name}~{seen[name]}"
        write_recording(recording_path(settings.recordings_path, (suite, case_id)), recording, (suite, case_id))
        lines.append(f"  - id: {_scalar(case_id)}\n    turns:\n")
        lines += [f"      - user: {_scalar(message)}\n" for message in messages]
    write_text(path, lines)
    return path, len(logs)


def _redacted(logged: Logged, rules: Rules) -> tuple[Recording, str, list[Any]]:
    """A conversation's recording, id and user's messages."""
    salt = secrets.token_hex(8)
    tape = Tape(rules, Live(), salt=salt)
    rules.secrets.read_environment()
    redactor = tape.redactor.without(path=PROJECT)
    replies = [Reply(json=answer_reply(Response(turn.output, turn.tool_calls))) for turn in logged.turns]
    for reply in replies:
        redactor.learn(answer_request(None), reply)
    messages = [redactor.value(turn.message) for turn in logged.turns]
    history: list[dict[str, Any]] = []
    for number, (message, turn) in enumerate(zip(messages, logged.turns, strict=True), 1):
        tape.begin_turn(number)
        exchange, _ = tape.play(Channel.AGENT, answer_request(message, history))
        exchange.reply = replies[number - 1]
        history += [{"role": "user", "content": message}, {"role": "assistant", "content": as_text(turn.output)}]
    exchanges = tape.redacted()
    answers = tuple(exchange.reply.json["output"] for exchange in exchanges)
    recording = Recording(salt=salt, takes=(Take(id=take_id(exchanges), answers=answers, exchanges=exchanges),))
    return recording, HIDDEN.sub("redacted", redactor.text(logged.id)), messages


def _scalar(value: Any) -> str:
    """JSON is YAML, once the characters that YAML reads otherwise are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text)

"""`--pdb`: the debugger, where an agent raised."""

import asyncio
import bdb

from aes.core.debugger import examine
from aes.core.errors import Abort, AesError
from aes.core.exchange import Channel
from aes.core.imports import user_traceback
from aes.core.text import printable
from aes.runner.trial.conversation import Conversation

_NOT_THE_AGENTS = (asyncio.CancelledError, KeyboardInterrupt, bdb.BdbQuit, Abort, AesError)


def debug_crash(conversation: Conversation) -> None:
    """In a session that debugs, let the user examine a finished conversation's crash, while its workspace is there."""
    error = conversation.error
    if error is None or not conversation.resources.options.debug:
        return
    tape = conversation.tape
    is_the_agents = conversation.error_channel is Channel.AGENT and not isinstance(error, _NOT_THE_AGENTS)
    if is_the_agents and not tape.misses:  # What a stale trial raises is no bug of its own.
        name = "/".join(conversation.case.key)
        traceback = tape.redactor.text(user_traceback(error, conversation.resources.settings.root))
        examine(error, printable(f"\n{name} raised:\n{traceback}\nType c for the next trial, or q to end the run."))

"""Sending the traffic of a command or ACP agent through its trial's tape."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from aes.agents.base import TrialContext
from aes.capture import proxy
from aes.capture.current import TapeContext
from aes.capture.proxy.certificates import BUNDLE_VARIABLES
from aes.capture.proxy.environment import NODE_HOOK, node_options
from aes.core.exchange import Channel
from aes.core.workspace import Workspace


def is_contained(workspace: Workspace | None) -> bool:
    """Whether the trial's programs run in a container."""
    return workspace is not None and bool(workspace.contain([], {}))


@contextmanager
def routed(trial: TrialContext, env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yields what to add to aes's environment for the agent's process: its own `env`, and the way to the proxy."""
    route = proxy.open_route(TapeContext(trial.tape, Channel.AGENT), {**os.environ, **env})
    variables = {**env, **proxy.variables_for(route)}
    if not (trial.workspace and is_contained(trial.workspace)):
        yield variables
        return
    with tempfile.TemporaryDirectory(prefix=".aes-", dir=trial.workspace.path) as folder:  # It sees only these files.
        bundle = shutil.copy(variables[BUNDLE_VARIABLES[0]], folder)
        options = node_options(env, str(shutil.copy(NODE_HOOK, folder)))
        yield variables | dict.fromkeys(BUNDLE_VARIABLES, str(bundle)) | {"NODE_OPTIONS": options}

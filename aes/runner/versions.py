"""Running cases in another version of the project: a commit or the working tree, with chosen files changed.

The agent, its tools and its fixtures are the version's. The cases, the checks and the user's own judges are today's.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.agents.loading import FailedImport
from aes.capture.current import MARKED_CALL, current, use_tape
from aes.checks import sentences
from aes.checks.judging import Plan, Planner
from aes.checks.registry import new_judges
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.git import GIT_FAILED
from aes.core.imports import is_library, load_module, module_files, user_traceback
from aes.core.result import CaseResult, Key, Source
from aes.runner import redirect, warm
from aes.runner.checkout import MOST_IGNORED_BYTES, Copy
from aes.runner.options import SessionOptions
from aes.runner.resources import OnTrial
from aes.runner.session import Deliver, Session, Work
from aes.runner.worker_process import Batch, Job, WorkerProcess
from aes.runner.workers import WorkerPool
from aes.settings import VariantForm, load_settings

_THE_VERSIONS_OWN = ("agent", "tools", "fixtures", "recorded_tools")
"""The settings that are read from the version's file, unless a flag or a variable gives them."""


class CannotImport(AesError):
    """The version does not load, which says nothing of its cases."""


class Version:
    """The project at a commit, or with None as it is now. It is an `Executor`, and must be stopped.

    `options` are those of its process. By default they are the session's, for live trials. For a replay, the
    recordings are the version's, unless `settings.recordings` is an absolute path. Raises `AesError` if git refuses.
    """

    def __init__(
        self,
        session: Session,
        commit: str | None = None,
        options: SessionOptions | None = None,
        *,
        may_fork: bool = False,
    ) -> None:
        options = options or replace(session.options, source=Source.LIVE)
        root = session.settings.root
        try:
            with use_tape(None):
                copy = self._copy = Copy(root, commit)
        except GIT_FAILED as error:
            said = os.fsdecode(getattr(error, "stderr", None) or str(error)).strip()
            raise AesError(f"git cannot make a copy of the project: {said}") from None
        self._log = copy.scratch / "foreign files"
        self._log.touch()
        shared = [*copy.unversioned, Path(__file__).resolve().parents[1], Path(sys.prefix).resolve()]
        installed = list(copy.installed_files())
        places = {
            "checkout": str(copy.checkout),
            "copy": str(copy.top),
            "shared": [str(path) for path in shared if copy.checkout in path.parents],
            "wrong": list(map(str, [*copy.too_large, *installed])),
            "log": str(self._log),
        }
        startup = f"{inspect.getsource(redirect)}\ninstall(**{places!a})\nimport_next_sitecustomize()\n"
        (copy.scratch / "sitecustomize.py").write_text(startup, "utf-8")
        if may_fork:
            warm.launcher().start_parent(root)
        self._worker = WorkerProcess(may_fork=may_fork and not installed)  # The warm parent takes those for libraries.
        self._options = replace(options, baseline=None, variant=options.variant or VariantForm())
        self._pool = WorkerPool(session, [self._worker], self._options, partial(_open_session, places, _judges()))

    async def change(self, files: Mapping[Path, bytes | None]) -> None:
        """Become the version that differs from the first in these files, named as in the checkout. None removes one."""
        await self._pool.stop()
        self._copy.change(files)
        self._log.write_bytes(b"")

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None:
        """Run the cases, as `Session.run` does. Raises `AesError` if the version does not load or is not isolated."""

        async def deliver_if_isolated(result: CaseResult) -> None:
            self._check_isolation()
            await deliver(result)

        await self._pool.run(work, deliver_if_isolated, on_trial, reruns)

    async def ask(self, cases: Sequence[Case], jobs: Sequence[Job], source: Source) -> Sequence[Any]:
        """Return the answers of jobs about these cases, which may use any tape policy, from a process of their own.

        Raises as `run` does, and `AesError` if the process dies.
        """
        options = replace(self._options, source=source)
        batch = Batch(options, list(enumerate(cases)), jobs=jobs, open_session=self._pool.open_session)
        await self._pool.stop()
        try:
            return await self._worker.ask(batch)
        finally:
            await self._pool.stop()
            self._check_isolation()

    def stop_forking(self) -> None:
        self._worker.may_fork = False

    async def stop(self) -> None:
        """End its process, and remove its copy."""
        await self._pool.stop()
        self._copy.remove()

    def _check_isolation(self) -> None:
        """Raise `AesError` if the version used a file that is not its own, so that its trials are not the version's."""
        copy = self._copy
        for path in map(Path, os.fsdecode(self._log.read_bytes()).splitlines()):
            if path in copy.too_large:
                raise AesError(
                    f"that version needs {path.relative_to(copy.top)}, and aes copies only "
                    f"{MOST_IGNORED_BYTES // 2**20} MB of what git ignores. Keep it outside the repository."
                )
            if is_library(str(path)) or copy.checkout not in path.parents:
                raise AesError(
                    f"that version imports today's code from {path}. Install the project with: pip install -e"
                )
            raise AesError(
                f"that version reads today's {path.relative_to(copy.checkout)} by an absolute path. "
                "Build the path from `__file__` or the working folder."
            )


class _TodaysPlanner(Planner):
    def plan(self, case: Case) -> Plan:
        """Plan outside any tape, since the files that checks read are not the agent's."""
        with use_tape(None):
            return super().plan(case)


@contextlib.contextmanager
def _open_session(places: dict[str, Any], judges: dict[str, str], batch: Batch) -> Iterator[Session]:
    """In a worker: move into the copy, import the version's agents, and then today's judges."""
    today = batch.options.settings
    is_loading_judges = False

    def is_agents() -> bool:
        context = current()
        return not is_loading_judges and (context.is_agents if context else MARKED_CALL.get() is not None)

    to_copy = redirect.install(**places, is_agents=is_agents)
    root = Path(to_copy.moved(str(today.root)))
    root.mkdir(parents=True, exist_ok=True)
    folder = to_copy.moved(os.getcwd())
    os.chdir(folder if os.path.isdir(folder) else root)
    for name, value in os.environ.items():
        os.environ[name] = os.pathsep.join(map(to_copy.moved, value.split(os.pathsep)))
    search = filter(None, [os.path.dirname(places["log"]), os.getenv("PYTHONPATH")])
    # `uv run` would point the shared environment's editable install at the copy.
    os.environ.update(PYTHONPATH=os.pathsep.join(search), UV_NO_SYNC="1")
    with contextlib.ExitStack() as stack:
        try:
            written = load_settings({name: getattr(today, name) for name in today.forced}, root)
            own = {name: getattr(written, name) for name in _THE_VERSIONS_OWN}
            own["agent"] = own["agent"] and own["agent"].replace(f"{places['checkout']}/", f"{places['copy']}/")
            settings = today.model_copy(update={**own, "root": root, "plugins": []})
            session = stack.enter_context(Session(replace(batch.options, settings=settings)))
            for _, case in batch.cases:
                _refuse_todays_build(settings.pick("agent", case.agent) or "", root, today.root, to_copy)
            session.prepare([case for _, case in batch.cases])
            for setup in session.resources.agents.setups.values():
                if isinstance(setup.agent, FailedImport):
                    raise setup.agent.error
            is_loading_judges = True
            _import_judges([*today.plugins, *batch.python_files], judges, today.root, to_copy, places)
            is_loading_judges = False
        except AesError as error:
            raise CannotImport(str(error)) from None
        except BaseException as error:
            raise CannotImport(user_traceback(error, root)) from None
        session.resources = replace(session.resources, planner=_TodaysPlanner(today, new_judges()))
        yield session


def _refuse_todays_build(agent: str, root: Path, todays_root: Path, to_copy: redirect.Redirect) -> None:
    """Raise `AesError` for a command that runs an ignored program, which was copied whatever the version."""
    for word in agent.removeprefix("cmd:").split() if agent.startswith("cmd:") and "&&" not in agent else ():
        file, original = root / word, str(todays_root / word)
        is_program = os.path.isfile(file) and (os.access(file, os.X_OK) or file.suffix in (".js", ".mjs", ".jar"))
        if is_program and root in file.resolve().parents and to_copy.moved(original) == original:
            raise AesError(
                f"{word} is today's build, which git ignores. Run the agent from its source, as `go run` or `tsx` does."
            )


def _import_judges(
    modules: Sequence[str], judges: dict[str, str], root: Path, to_copy: redirect.Redirect, places: dict[str, Any]
) -> None:
    """Import today's judges. They share the modules that the agent has imported, so that they see its state.

    What they import beyond that is today's, and is then put out of the agent's reach.
    """
    before, search = set(sys.modules), list(sys.path)
    sys.meta_path[sys.meta_path.index(to_copy)] = to_checkout = redirect.Redirect(places["copy"], places["checkout"])
    for name in modules:
        is_imported = name.endswith(".py") and to_copy.moved(str(root / name)) in module_files(before).values()
        if not is_imported:
            load_module(name, root)
    found = _judges()
    sys.meta_path[sys.meta_path.index(to_checkout)] = to_copy
    sys.path[:] = search
    for name, file in module_files(sys.modules.keys() - before).items():
        if to_copy.moved(file) != file:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if package in before:
                vars(sys.modules[package]).pop(attribute, None)
    for name in (name for name, source in judges.items() if found.get(name) != source):
        raise AesError(f'the judge "{name}" has changed, and the agent imports it. Give it a module of its own.')


def _judges() -> dict[str, str]:
    """Return the source of each judge and sentence that the user has registered in this process."""
    sources = {}
    for name, judge in {**new_judges(), **sentences.registered}.items():
        sources[name] = ""
        with contextlib.suppress(OSError, TypeError):
            sources[name] = inspect.getsource(judge if inspect.isroutine(judge) else type(judge))
    return sources

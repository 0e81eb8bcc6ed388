"""`pytest --aes`, and the `aes_tape` fixture.

pytest loads this wherever aes is installed, so the rest of aes is imported only once it is asked for.
"""

import functools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from aes.core.errors import AesError

if TYPE_CHECKING:
    from aes.core.case import Case
    from aes.core.result import Drift, Source
    from aes.runner.hosted import HostedTape
    from aes.runner.reruns import Rerunner
    from aes.runner.session import Session

_JUDGED = "aes_judged"
_CASES = "aes-cases"
"""The name under which `_Cases` is registered."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("aes", "record and replay LLM agents")
    group.addoption("--aes", action="store_true", help="Collect each aes case as a test.")
    group.addoption("--aes-record", action="store_true", help="Record what is missing or stale.")
    group.addoption("--aes-live", action="store_true", help="Call the real models, and record nothing.")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.aes_record and config.option.aes_live:
        raise pytest.UsageError("Give --aes-record or --aes-live, not both.")
    if config.option.aes_record and getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("--aes-record needs one process, as tests share a recording. Add -n0.")
    if config.option.aes:
        try:
            config.pluginmanager.register(_Cases(config), _CASES)
        except AesError as error:
            raise pytest.UsageError(_printable(str(error))) from None


class _Cases:
    """The hooks of `--aes`."""

    def __init__(self, config: pytest.Config) -> None:
        # The session is entered only while aes has work, so that the tests around its cases are left alone.
        self.aes = _open_session(config, _source(config))
        here = config.invocation_params.dir
        folder = self.aes.settings.cases_path.resolve()
        given = [(here / argument.partition("::")[0]).resolve() for argument in config.args]
        if config.args_source is not config.ArgsSource.ARGS and not any(map(folder.is_relative_to, given)):
            config.args.append(str(folder))
            given = [folder]
        with self.aes:
            cases = self.aes.load(_case_paths(given, folder))
            self.aes.use_baseline(None, cases)
            # Before any test module can import an agent unseen, or without the keys that replay stands in for.
            self.aes.prepare(cases)
        config.addinivalue_line("markers", "aes: a case collected by --aes")
        self.files: dict[Path, list[Case]] = defaultdict(list)
        for case in cases:
            self.files[(here / case.file).resolve()].append(case)
        self.folders = {folder for file in self.files for folder in file.parents}
        self.judged: list[bool] = []

    def pytest_report_header(self) -> str:
        doing = {"replay": "replaying offline", "record": "recording", "live": "running live; nothing is recorded"}
        return f"aes: {doing[self.aes.options.source]}"

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        """Collect cases also in a folder that pytest skips by name, such as `build` or `.evals`."""
        passed_over = any(map(collection_path.match, config.getini("norecursedirs")))
        return False if passed_over and collection_path.resolve() in self.folders else None

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, list[Any], list[Any]]:
        others = yield
        if file_path.resolve() not in self.files:
            return others
        # pytest takes any Python file that is named on the command line for a test module.
        has_tests = any(map(file_path.match, parent.config.getini("python_files")))
        return [Suite.from_parent(parent, path=file_path), *(others if has_tests else ())]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note whether each case was judged. Under xdist, this receives every worker's reports."""
        self.judged += [bool(value) for name, value in report.user_properties if name == _JUDGED]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._judged_nothing() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        if self._judged_nothing() and exitstatus == pytest.ExitCode.OK:
            terminalreporter.line("aes: nothing was judged, so the run is not green.", red=True)

    def _judged_nothing(self) -> bool:
        return bool(self.judged) and not any(self.judged)


def _case_paths(given: list[Path], folder: Path) -> list[Path]:
    """Return the paths to load cases from, among pytest's arguments, which may name tests too.

    A folder outside the project's cases is used only if no argument is inside them.
    """
    overlapping = (path for path in given if path.is_relative_to(folder) or folder.is_relative_to(path))
    inside = [path if path.is_relative_to(folder) else folder for path in overlapping]
    files = [path for path in given if path.is_file() and path.suffix != ".py"]
    return [*inside, *files] or given


class Suite(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        plugin = self.config.pluginmanager.getplugin(_CASES)
        for case in plugin.files[self.path.resolve()]:
            yield CaseItem.from_parent(self, name=_printable(case.id), aes=plugin.aes, case=case)


@functools.cache
def _rerunner(session: "Session") -> "Rerunner":
    """Return the session's one `Rerunner`, so that all cases share its budget."""
    from aes.runner.reruns import Rerunner

    return Rerunner(session, session, session.options.cases, say=print)


class CaseItem(pytest.Item):
    def __init__(self, *, aes: "Session", case: "Case", **options: Any) -> None:
        super().__init__(**options)
        self._aes = aes
        self._case = case
        self.add_marker("aes")
        self.extra_keyword_matches.update(case.tags)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._case.line or 1) - 1, f"{self._case.suite}/{self.name}"

    def setup(self) -> None:
        _report_late_calls_at_end(self.session, self._aes)

    def runtest(self) -> None:
        from aes.core.result import Drift, Run, RunInfo
        from aes.gate.decision import decide, undecided_warnings

        with self._aes as session:
            result = session.complete(_rerunner(session).run_alone(self._case))
        gate = decide(
            Run(RunInfo("", source=session.options.source, filtered=True), [result]), session.options.baseline
        )
        for warning in undecided_warnings(gate.diff):
            self.warn(pytest.PytestWarning(_printable(warning)))
        self.user_properties.append((_JUDGED, bool(result.counts.trials)))
        trial = result.representative_trial
        reason = _printable(result.reason)
        if result.key in gate.fatal:
            if result.status == "stale":
                from aes.report.wording import drifts_of, would_fail

                drifts = drifts_of(result) or [Drift(result.reason.rstrip("."))]
                raise _failure(_stale(drifts, "aes record", would_fail(result)))
            lines = [f"{result.status}: {result.reason}" if result.reason else "; ".join(gate.reasons)]
            what = "undecided" if gate.diff.undecided else "regression"
            lines += [f"{what}: {change.reason}" for change in (gate.diff.undecided or gate.diff.regressions).values()]
            lines += [trial.traceback] if trial and trial.traceback else []
            raise _failure("\n".join(lines))
        if result.status == "skipped":
            pytest.skip(reason)
        if not result.passed:
            pytest.xfail(f"{'flaky' if gate.diff.flaky else 'known failure'}: {reason}")
        if gate.reasons:
            raise _failure("; ".join(gate.reasons))


@pytest.fixture(scope="session")
def _aes_session(pytestconfig: pytest.Config) -> "Session":
    from aes.core.result import Source

    source = _source(pytestconfig) or Source.REPLAY
    plugin = pytestconfig.pluginmanager.getplugin(_CASES)
    if isinstance(plugin, _Cases) and plugin.aes.options.source is source:
        return plugin.aes
    try:
        return _open_session(pytestconfig, source)
    except AesError as error:
        raise _failure(str(error)) from None


@pytest.fixture
def aes_tape(request: pytest.FixtureRequest, _aes_session: "Session") -> Iterator[None]:
    """Replay this test's model calls, HTTP and recorded tools strictly. --aes-record records them."""
    from aes.recording.file import recording_path
    from aes.runner.hosted import HostedTape

    item = request.node
    _report_late_calls_at_end(request.session, _aes_session)
    plugins = request.config.pluginmanager
    group = item.nodeid.rpartition(item.name)[2]  # What xdist's `--dist loadgroup` appends to a test's id.
    key = item.path.stem, item.nodeid.partition("::")[2].removesuffix(group)
    try:
        tape = HostedTape(_aes_session, key, recording_path(item.path.parent / "__recordings__", key))
        plugins.register(watch := _Watch(tape))
        request.addfinalizer(lambda: plugins.unregister(watch))
        with tape.playing():
            yield
        trial = tape.finish()
    except AesError as error:
        raise _failure(str(error)) from None
    if trial.fault:
        not_saved = "not saved: " if request.config.option.aes_record else ""
        raise _failure(not_saved + trial.reason.removeprefix(not_saved))
    if trial.drift and not watch.reported:
        raise _failure(_stale(trial.drift, "pytest --aes-record"))


@functools.cache
def _report_late_calls_at_end(tests: pytest.Session, session: "Session") -> None:
    """Make late calls fail the last test's teardown, since their own tests have their outcomes by then."""

    def report() -> None:
        late_calls = session.resources.shared.group.late_calls
        if late_calls:
            raise _failure("\n".join(f"{'::'.join(key)}: {problem}" for key, problem in late_calls.items()))

    tests.addfinalizer(report)


class _Watch:
    """Tells a tape how its test ends. A stale test fails, even if it skips or is expected to fail."""

    def __init__(self, tape: "HostedTape") -> None:
        self._tape = tape
        self.reported = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from aes.core.verdict import Status

        report = yield
        if call.when == "call":
            if not call.excinfo:
                self._tape.note_ending(Status.PASSED)
            elif call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)) or hasattr(report, "wasxfail"):
                self._tape.note_ending(Status.FAILED)
            else:
                self._tape.note_ending(None)
        if (call.when == "call" or call.excinfo) and (drift := self._tape.so_far().drift):
            self.reported = True
            failures = [report.longreprtext] if report.failed and self._tape.failure_is_new else []
            report.outcome = "failed"
            report.longrepr = _stale(drift, "pytest --aes-record", failures)
            vars(report).pop("wasxfail", None)
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self.reported = True


def _open_session(config: pytest.Config, source: "Source | None") -> "Session":
    """Return a session that lasts as long as pytest does. With no source, it runs as `aes run` would."""
    from aes.runner.options import Host, SessionOptions
    from aes.runner.session import Session, usual_source
    from aes.settings import load_settings

    settings = load_settings(start=config.invocation_params.dir)
    session = Session(SessionOptions(settings, source or usual_source(settings), Host.TEST_RUNNER))
    config.add_cleanup(session.close)
    return session


def _source(config: pytest.Config) -> "Source | None":
    from aes.core.result import Source

    if config.option.aes_record:
        return Source.RECORD
    return Source.LIVE if config.option.aes_live else None


def _stale(drifts: "Iterable[Drift]", command: str, failures: Sequence[str] = ()) -> str:
    from aes.report.wording import stale_lines

    lines = ["\n  ".join([f"stale: {drift.cause}.", *drift.lines]) for drift in drifts]
    return _printable("\n".join([*lines, *stale_lines((), failures), f"Record it with: {command}"]))


def _failure(message: str) -> BaseException:
    return pytest.fail.Exception(_printable(message), pytrace=False)


def _printable(text: str) -> str:
    from aes.core.text import printable

    return printable(text)

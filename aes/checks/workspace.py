"""Checks on what an agent left in its workspace."""

import asyncio
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self
from xml.etree import ElementTree

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, model_validator

from aes.checks.check import Check, Evidence, agent_did_not_run, all_of, failed, prefixed, spelled, unknown, with_items
from aes.checks.data import Expected, Paths
from aes.checks.registry import CHECKS
from aes.checks.text import Patterns, Phrases, compiled
from aes.core.errors import AesError
from aes.core.fields import Count, Form, Many, Pattern, Positive, typed
from aes.core.files import exists
from aes.core.imports import own
from aes.core.text import clip, count, quote
from aes.core.transcript import Turn
from aes.core.verdict import Item, Verdict
from aes.core.workspace import Contents, InnerPath, ShellCommand, Workspace, within

_MOST_FILE_BYTES = 64 * 2**20
_ISSUE = r"^(?:\s*--> )?[^\s:][^:\n]*?\.\w+(?::\d+\b|\(\d+,\d+\))(?!.*?: note:)|^\s+\d+:\d+\s+(?:error|warning)\b"
"""A line that names a place, in the ways of ruff, flake8, mypy, pylint, gcc, tsc and eslint."""
_PLACE_IN_A_FILE = re.compile(r"(?:^|:)\d+(?::\d+)?\b|\(\d+,\d+\)")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_NEGATED = re.compile(r"(?<![^\s;&(])! (?:(?!&&|\|\|)[^;\n])*")
_WITH_PIPEFAIL = (
    "command -v bash >/dev/null && exec bash --posix -O xpg_echo -o pipefail -c {0}; exec sh -o pipefail -c {0}"
)
"""With these options bash reads a line as sh does. An `sh` that lacks `pipefail` fails."""
_BROKEN_PIPE = 141
"""The status of a writer whose reader had enough, as with `head`."""
_RUN_ALONE = BeforeValidator(lambda value: {"run": value} if isinstance(value, str | list) else value)
"""Not `short_for`: a JSON file's `command: true` would run the program `true`, and always pass."""


class _InWorkspace(Check):
    needs_workspace = True

    async def evaluate(self, evidence: Evidence) -> Verdict:
        assert evidence.workspace
        verdict = agent_did_not_run(evidence, "left no files")
        verdict = verdict or await self.judge_workspace(evidence.workspace, evidence)
        return prefixed(f"{type(self).__name__.lower()}:", verdict)

    @abstractmethod
    async def judge_workspace(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        """Judge what an agent that really ran left behind."""


class FileForm(Form):
    exists: bool = True
    equals: Expected | None = None
    contains: Phrases | None = None
    not_contains: Phrases | None = None
    regex: Patterns | None = None
    json_path: Paths | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        return {"exists": typed(value)} if isinstance(typed(value), bool) else value

    @model_validator(mode="after")
    def _can_pass(self) -> Self:
        if empty := [key for key in self.model_fields_set if getattr(self, key) is None]:
            raise ValueError(f'"{empty[0]}" is empty. Give it a value, or remove it')
        if not self.exists and self.checks():
            raise ValueError("a file that must not exist has no text to check. Remove one or the other")
        return self

    def checks(self) -> list[Any]:
        """Build the checks on the file's text, which are those of the same keys on an answer."""
        given = [(key, value) for key, value in self if key in CHECKS and value is not None]
        return [own(CHECKS[key]).model_construct(**{key: value}) for key, value in given]


def _names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return dict.fromkeys(names, True) if isinstance(names, list) and all(isinstance(n, str) for n in names) else value


class Files(_InWorkspace):
    """The workspace has these files. A name may hold `*` and `**`.

    A mapping gives each name `true`, `false`, or checks on its text. Files are read as UTF-8, up to 64 MB, and never
    through a link that leads out of the workspace.
    """

    files: Annotated[dict[InnerPath, FileForm], Field(min_length=1), BeforeValidator(_names)]

    async def judge_workspace(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        return all_of([_file(workspace.root, name, form, evidence) for name, form in self.files.items()])


def _file(root: Path, name: str, form: FileForm, evidence: Evidence) -> Verdict:
    """Judge one name, which may be a pattern."""
    try:
        paths = sorted(root.glob(name)) if "*" in name else [root / name]
        present = [path for path in paths if exists(path) or (path.is_symlink() and not form.exists)]
    except (OSError, ValueError) as error:  # A locked folder, a name that is too long, or **.txt before Python 3.13.
        return unknown(name, f"cannot look for {name}: {getattr(error, 'strerror', error)}")
    found = [path.relative_to(root).as_posix() for path in present]
    if not form.exists:
        listed = clip(", ".join(found))
        items = [Item(f"no {each}", each) for each in found]
        return Verdict(not found, reason=f"expected no {name}, found {listed or 'none'}", evidence=listed, items=items)
    if not found:
        beside = ", ".join(path.relative_to(root).as_posix() for path in sorted((root / name).parent.glob("*")))
        return failed(f"{name} exists", f"expected {name}, found {clip(beside) or 'nothing'}", f"no {name}")
    if checks := form.checks():
        return all_of([verdict for each in found for verdict in _content_verdicts(root, each, checks, evidence)])
    return Verdict(True, reason=f"found {clip(', '.join(found))}")


def _content_verdicts(root: Path, name: str, checks: list[Any], evidence: Evidence) -> Iterator[Verdict]:
    if (content := _read(root, name)) is None:
        reason = f"expected {name} to be a file, found a folder or a link that leads out of the workspace"
        yield failed(f"{name} is a file", reason, name)
        return
    text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    for check in checks:
        verdict = check.evaluate(replace(evidence, turns=[Turn(None, text)]))
        reason = verdict.reason.replace("the answer", "the file", 1) if verdict.passed else verdict.reason
        items = [] if verdict.passed else verdict.items or [Item(check.words())]
        quoted = f"{name}: {verdict.evidence or clip(text)}"
        yield prefixed(name, Verdict(verdict.passed, verdict.score, f"{name}: {reason}", evidence=quoted, items=items))


def _read(root: Path, name: str | Path) -> bytes | None:
    if (path := within(root, name)) is None or not path.is_file():
        return None
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise AesError(f"{name} is larger than the limit of {_MOST_FILE_BYTES // 2**20} MB. Check it with `command`.")
    return path.read_bytes()


class _ShellForm(Form):
    working_dir: InnerPath = "."
    timeout: Positive | None = None

    async def result(self, workspace: Workspace, command: str) -> tuple[int, str] | Verdict:
        """Run a command, for its exit code and its output. Returns a failed verdict if it took too long."""
        syntax = _QUOTED.sub("", command).strip()
        has_pipe = os.name != "nt" and _PIPE.search(_NEGATED.sub("", syntax))  # `!` would make a failed part a pass.
        line = _WITH_PIPEFAIL.format(shlex.quote(command)) if has_pipe else command
        try:
            async with asyncio.timeout(self.timeout):
                code, printed = await workspace.shell(line, self.working_dir)
            is_one_pipe = has_pipe and not re.search(r"[;\n]|&&", syntax)
            return 0 if code == _BROKEN_PIPE and is_one_pipe else code, printed
        except TimeoutError:
            reason = f"expected {quote(command)} to end within {self.timeout:g} s, found it still running"
            return failed(f"{spelled(command)} ends in time", reason, reason)


class CommandForm(_ShellForm, Contents):
    run: ShellCommand
    exit_code: int = 0
    junit: InnerPath | None = None

    @model_validator(mode="after")
    def _every_line_counts(self) -> Self:
        if re.search(r"(?m)^[ \t]*! (?!.*(?:\|\||&&|\\$)).*\n\s*\S", self.run):
            raise ValueError("a shell goes on when a line that starts with ! fails. End that line with `|| exit 1`")
        syntax = _QUOTED.sub("", self.run)
        if _PIPE.search("".join(_NEGATED.findall(syntax))) and _PIPE.search(_NEGATED.sub("", syntax)):
            raise ValueError("a pipe after ! cannot be judged beside another pipe. Give it a `command` of its own")
        return self


class Command(_InWorkspace):
    """The shell command `run` ends with `exit_code`, in the workspace. A command alone is short for `run`.

    - `copy_from` and `files` are put in just before it runs: tests that the agent can neither read nor change.
    - `junit` names the JUnit XML file that it writes. The score is then the share of tests that pass, skipped ones
      aside. No file, or no test, fails.
    - `working_dir` is a folder below the workspace's own. After `timeout` seconds the check fails.
    - A script stops at the first command that fails, and a pipe fails if any part does, except on Windows. A line
      that starts with `!` must be the last, or end with `|| exit 1`.
    """

    command: Annotated[CommandForm, _RUN_ALONE]

    async def judge_workspace(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        form = self.command
        workspace.fill(form)
        report = workspace.path / form.working_dir / form.junit if form.junit else None
        if report and within(workspace.root, report.parent) and not report.is_dir():
            report.unlink(missing_ok=True)  # Only what this run writes counts.
        # A shell reports only its last command's exit code, unless it is told to stop at a failure.
        has_several = "\n" in form.run.strip() or (";" in _QUOTED.sub("", form.run) and "$?" not in form.run)
        script = f"set -e; {form.run}" if has_several and os.name != "nt" else form.run
        if isinstance(result := await form.result(workspace, script), Verdict):
            return result
        code, printed = result
        ended = Verdict(True, reason=f"{quote(form.run)} ended with exit code {code}")
        if code != form.exit_code:
            reason = f"expected exit code {form.exit_code} from {quote(form.run)}, found {code}{last_lines(printed)}"
            words = f"{spelled(form.run)} exits with {form.exit_code}, not {code}"
            ended = failed(words, reason, last_lines(printed)[2:] or reason)
        if report is None:
            return ended
        tests = _junit(_read(workspace.root, report), report.name, printed)
        # The same tests may fail in a run that then crashes, so the exit code is an item too.
        return ended if tests.passed and not ended.passed else with_items(tests, *ended.items)


def _junit(content: bytes | None, name: str, printed: str) -> Verdict:
    """Judge a JUnit XML report. The score is the share of the tests that ran which passed."""

    def no_tests(reason: str) -> Verdict:
        return failed(f"{name} lists tests that ran", reason, reason)

    if content is None:
        return no_tests(f"expected the command to write {name}, found no such file{last_lines(printed)}")
    try:
        tests = list(ElementTree.fromstring(content).iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return no_tests(f"expected JUnit XML in {name}, found {error}")
    items = []
    passed = 0
    for test in tests:
        if faults := [child for child in test if child.tag in ("failure", "error")]:
            message = (faults[0].get("message") or faults[0].text or "").strip().partition("\n")[0]
            shown = f"{test.get('name')} ({clip(message, 100)})" if message else str(test.get("name"))
            full_name = ".".join(filter(None, [test.get("classname"), test.get("name")]))
            items.append(Item(f"test {full_name}", shown))
        elif test.find("skipped") is None:
            passed += 1
    ran = passed + len(items)
    skipped = f", {len(tests) - ran} skipped" if len(tests) > ran else ""
    if items:
        names = clip(", ".join(item.evidence for item in items), 600)
        reason = f"expected every test to pass, found {passed} of {ran} passing{skipped}. Failed: {names}"
        return Verdict(False, passed / ran, reason, evidence=reason, items=items)
    if not passed:
        return no_tests(f"expected tests to pass, found none that ran{skipped}{last_lines(printed)}")
    return Verdict(True, reason=f"{count(passed, 'test')} passed{skipped}")


class LintForm(_ShellForm):
    run: Annotated[Many[ShellCommand], Field(min_length=1)]
    max_issues: Count = 0
    pattern: Pattern = _ISSUE


class Lint(_InWorkspace):
    """The commands in `run` print at most `max_issues` issues. Commands alone are short for `run`.

    An issue is a line that names a place, such as `cart.py:3`, or that matches your `pattern`. A linter that exits
    with an error and no such line fails the check. One that cannot be started is an error.
    """

    lint: Annotated[LintForm, _RUN_ALONE]

    async def judge_workspace(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        form = self.lint
        wanted = f"at most {count(form.max_issues, 'issue')}" if form.max_issues else "no issues"
        results = [await self._issues(workspace, command, wanted) for command in form.run]
        failures = [result for result in results if isinstance(result, Verdict)]
        issues = [issue for result in results if isinstance(result, list) for issue in result]
        if len(issues) > form.max_issues:
            listed = "\n".join(clip(issue) for issue in issues[:10])
            # An edit above an issue moves it, and does not make it a new one.
            items = [Item(_PLACE_IN_A_FILE.sub("", issue).strip(), issue) for issue in issues]
            reason = f"expected {wanted}, found {len(issues)}:\n{listed}"
            failures.append(Verdict(False, reason=reason, evidence=listed, items=items))
        if failures:
            return all_of(failures)
        return Verdict(True, reason=f"found {count(len(issues), 'issue')}")

    async def _issues(self, workspace: Workspace, command: str, wanted: str) -> list[str] | Verdict:
        """Run a linter, for the lines that name an issue. Returns a failed verdict if it gave none to count."""
        if isinstance(result := await self.lint.result(workspace, command), Verdict):
            return result
        code, printed = result
        if code in (126, 127):
            raise AesError(f"the linter {quote(command)} cannot be run{last_lines(printed)}")
        lines = re.sub(r"\x1b\[[0-9;]*m", "", printed).splitlines()
        found = [line.strip() for line in lines if compiled(self.lint.pattern).search(line[:1000])]
        if found or not code:
            return found
        reason = f"expected {wanted}, found exit code {code} from {quote(command)} and no line to count"
        ending = last_lines(printed)
        return failed(f"{spelled(command)} exits with 0, not {code}", reason + ending, ending[2:] or reason)


def last_lines(printed: str) -> str:
    """Return the end of a command's output, with a colon before it, to append to a sentence."""
    lines = [clip(line) for line in printed.strip().splitlines()[-12:]]
    return ":\n" + "\n".join(lines) if lines else ""

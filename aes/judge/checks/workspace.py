"""Checks on what an agent left in its workspace."""

import asyncio
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self
from xml.etree import ElementTree

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, model_validator

from aes.data.fields import Form, Many, Pattern, Positive, typed
from aes.data.text import clip, count, quote
from aes.data.transcript import Turn
from aes.data.verdict import Verdict
from aes.data.workspace import Contents, InnerPath, ShellCommand, Workspace, within
from aes.errors import AesError
from aes.judge.check import Check, Evidence
from aes.judge.checks.structure import JsonPath, Paths
from aes.judge.checks.text import Contains, Equals, Expected, NotContains, Patterns, Regex, Words
from aes.judge.checks.values import agent_did_not_run, all_of

MOST_FILE_BYTES = 64 * 2**20
_ISSUE = r"^(?:\s*--> )?[^\s:][^:\n]*?\.\w+(?::\d+\b|\(\d+,\d+\))(?!.*?: note:)|^\s+\d+:\d+\s+(?:error|warning)\b"
"""A line that names a place, in the ways of ruff, flake8, mypy, pylint, gcc, tsc and eslint."""


class _InWorkspace(Check):
    needs_workspace = True

    async def evaluate(self, evidence: Evidence) -> Verdict:
        assert evidence.workspace
        return agent_did_not_run(evidence, "left no files") or await self.look(evidence.workspace, evidence)

    async def look(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        raise NotImplementedError


class FileForm(Form):
    exists: bool = True
    equals: Expected | None = None
    contains: Words | None = None
    not_contains: Words | None = None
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
        kinds: dict[str, type[Check]] = {"equals": Equals, "contains": Contains, "not_contains": NotContains}
        kinds |= {"regex": Regex, "json_path": JsonPath}
        given = {key: value for key in kinds if (value := getattr(self, key)) is not None}
        return [kinds[key].model_construct(**{key: value}) for key, value in given.items()]


def _names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return dict.fromkeys(names, True) if isinstance(names, list) and all(isinstance(n, str) for n in names) else value


class Files(_InWorkspace):
    files: Annotated[dict[InnerPath, FileForm], Field(min_length=1), BeforeValidator(_names)]

    async def look(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        return all_of([_file(workspace.root, name, form, evidence) for name, form in self.files.items()])


def _file(root: Path, name: str, form: FileForm, evidence: Evidence) -> Verdict:
    is_pattern = "*" in name
    paths = sorted(root.glob(name)) if is_pattern else [root / name]
    found = [p.relative_to(root).as_posix() for p in paths if p.exists() or (p.is_symlink() and not form.exists)]
    if not form.exists:
        listed = clip(", ".join(found))
        return Verdict(not found, reason=f"expected no {name}, found {listed or 'none'}", evidence=listed)
    if not found:
        beside = ", ".join(p.relative_to(root).as_posix() for p in sorted((root / name).parent.glob("*")))
        return Verdict(False, reason=f"expected {name}, found {clip(beside) or 'nothing'}", evidence=f"no {name}")
    verdicts = []
    for each in found if (checks := form.checks()) else ():
        if (content := _read(root, each)) is None:
            reason = f"expected {each} to be a file, found a folder or a link that leads out of the workspace"
            return Verdict(False, reason=reason, evidence=each)
        text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
        for check in checks:
            verdict = check.evaluate(replace(evidence, turns=[Turn(None, text)]))
            reason = f"{each}: {verdict.reason.replace('the answer', 'the file', verdict.passed)}"
            quoted = f"{each}: {verdict.evidence or clip(text)}"
            verdicts.append(Verdict(verdict.passed, verdict.score, reason, evidence=quoted))
    return all_of(verdicts) if verdicts else Verdict(True, reason=f"found {clip(', '.join(found))}")


def _read(root: Path, name: str | Path) -> bytes | None:
    if (path := within(root, name)) is None or not path.is_file():
        return None
    if path.stat().st_size > MOST_FILE_BYTES:
        raise AesError(f"{name} is larger than the limit of {MOST_FILE_BYTES // 2**20} MB. Check it with `command`.")
    return path.read_bytes()


class _Run(Form):
    working_dir: InnerPath = "."
    timeout: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        return {"run": value} if isinstance(value, str | list) else value

    async def result(self, workspace: Workspace, command: str) -> tuple[int, str] | Verdict:
        try:
            async with asyncio.timeout(self.timeout):
                return await workspace.shell(command, self.working_dir)
        except TimeoutError:
            reason = f"expected {quote(command)} to end within {self.timeout:g} s, found it still running"
            return Verdict(False, reason=reason, evidence=reason)


class CommandForm(_Run, Contents):
    run: ShellCommand
    exit_code: int = 0
    junit: InnerPath | None = None

    @model_validator(mode="after")
    def _every_line_counts(self) -> Self:
        if re.search(r"(?m)^[ \t]*! (?!.*(?:\|\||&&|\\$)).*\n\s*\S", self.run):
            raise ValueError("a shell goes on when a line that starts with ! fails. End that line with `|| exit 1`")
        return self


class Command(_InWorkspace):
    command: CommandForm

    async def look(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        form = self.command
        workspace.fill(form)
        report = workspace.path / form.working_dir / form.junit if form.junit else None
        if report and within(workspace.root, report.parent) and not report.is_dir():
            report.unlink(missing_ok=True)  # Only what this run writes counts.
        # A shell reports only its last line's exit code, unless it is told to stop at a failure.
        script = f"set -e; {form.run}" if "\n" in form.run.strip() and os.name != "nt" else form.run
        if isinstance(result := await form.result(workspace, script), Verdict):
            return result
        code, printed = result
        ended = Verdict(True, reason=f"{quote(form.run)} ended with exit code {code}")
        if code != form.exit_code:
            reason = f"expected exit code {form.exit_code} from {quote(form.run)}, found {code}{last_lines(printed)}"
            ended = Verdict(False, reason=reason, evidence=last_lines(printed)[2:] or reason)
        if report is None:
            return ended
        tests = _junit(_read(workspace.root, report), report.name, printed)
        return ended if tests.passed and not ended.passed else tests


def _junit(content: bytes | None, name: str, printed: str) -> Verdict:
    def failure(reason: str, score: float = 0.0) -> Verdict:
        return Verdict(False, score, reason, evidence=reason)

    if content is None:
        return failure(f"expected the command to write {name}, found no such file{last_lines(printed)}")
    try:
        tests = list(ElementTree.fromstring(content).iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return failure(f"expected JUnit XML in {name}, found {error}")
    failed, outcomes = [], Counter[str]()
    for test in tests:
        if (fault := next((child for child in test if child.tag in ("failure", "error")), None)) is not None:
            message = (fault.get("message") or fault.text or "").strip().partition("\n")[0]
            failed.append(f"{test.get('name')} ({clip(message, 100)})" if message else str(test.get("name")))
        else:
            outcomes["passed" if test.find("skipped") is None else "skipped"] += 1
    passed, skipped = outcomes["passed"], f", {outcomes['skipped']} skipped" * bool(outcomes["skipped"])
    if failed:
        found = f"{passed} of {passed + len(failed)} passing{skipped}. Failed: {clip(', '.join(failed), 600)}"
        return failure(f"expected every test to pass, found {found}", passed / (passed + len(failed)))
    if not passed:
        return failure(f"expected tests to pass, found none that ran{skipped}{last_lines(printed)}")
    return Verdict(True, reason=f"{count(passed, 'test')} passed{skipped}")


class LintForm(_Run):
    run: Annotated[Many[ShellCommand], Field(min_length=1)]
    max_issues: Annotated[int, Field(ge=0)] = 0
    pattern: Pattern = _ISSUE


class Lint(_InWorkspace):
    lint: LintForm

    async def look(self, workspace: Workspace, evidence: Evidence) -> Verdict:
        form, issues = self.lint, []
        wanted = f"at most {count(form.max_issues, 'issue')}" if form.max_issues else "no issues"
        for command in form.run:
            if isinstance(result := await form.result(workspace, command), Verdict):
                return result
            code, printed = result
            if code in (126, 127):
                raise AesError(f"the linter {quote(command)} cannot be run{last_lines(printed)}")
            lines = re.sub(r"\x1b\[[0-9;]*m", "", printed).splitlines()
            found = [line.strip() for line in lines if re.search(form.pattern, line[:1000])]
            if code and not found:  # It crashed, or nobody knows how many issues it meant.
                reason = f"expected {wanted}, found exit code {code} from {quote(command)} and no line to count"
                return Verdict(False, reason=reason + last_lines(printed), evidence=last_lines(printed)[2:] or reason)
            issues += found
        if len(issues) <= form.max_issues:
            return Verdict(True, reason=f"found {count(len(issues), 'issue')}")
        listed = "\n".join(clip(issue) for issue in issues[:10])
        return Verdict(False, reason=f"expected {wanted}, found {len(issues)}:\n{listed}", evidence=listed)


def last_lines(printed: str) -> str:
    """The end of a command's output, to follow a sentence."""
    lines = [clip(line) for line in printed.strip().splitlines()[-12:]]
    return ":\n" + "\n".join(lines) if lines else ""

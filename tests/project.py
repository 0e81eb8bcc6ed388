"""A user's project in a temporary folder, driven through the command line."""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme
import yaml

from aes.core.imports import IMPORTED

REPOSITORY = Path(__file__).parent.parent

_FORKS = {"PYTHONHASHSEED": "0"}
"""With a fixed hash order, the check replay's process is a fork too, and imports no SDK again."""

CHAT_AGENT = """
from openai import OpenAI

client = OpenAI()
SYSTEM = "Be brief."

def run(message, history):
    messages = [{"role": "system", "content": SYSTEM}, *history, {"role": "user", "content": message}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
"""


def public_data(name):
    """A path in the third-party test data, which is kept beside the checkout. Skips where that is absent."""
    path = REPOSITORY.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the public test data ({name}) is not beside this checkout", allow_module_level=True)
    return path


@functools.cache
def _one_certificate():
    """Tests reach loopback alone, and to load the machine's authorities would be a third of each run's time."""
    file = tempfile.NamedTemporaryFile(suffix=".pem", buffering=0)  # noqa: SIM115
    file.write(trustme.CA().cert_pem.bytes())
    return file


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        assert self.out.startswith("{"), self.text
        return json.loads(self.out)

    @property
    def statuses(self):
        return {case["id"]: case["status"] for case in self.json["cases"]}

    @property
    def case(self):
        return self.json["cases"][0]

    @property
    def trial(self):
        return self.case["trials"][0]


class Project:
    def __init__(self, path, provider):
        self.path, self.provider = path, provider
        self.write("aes.toml", 'agent = "agent:run"\n')

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def edit(self, name, old, new):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def unseal(self, name):
        """Let a recording be edited by hand."""
        recording = json.loads(self.read(name))
        del recording["seal"]
        self.write(name, json.dumps(recording, indent=1))

    def agent(self, source=CHAT_AGENT):
        self.write("agent.py", source)

    def settings(self, text):
        self.write("aes.toml", self.read("aes.toml") + textwrap.dedent(text) + "\n")

    def cases(self, *cases, **suite):
        """Write cases/suite.yaml. A case's `id` and `input` have defaults."""
        opening = {"input", "turns", "simulate"}
        full = [{"id": f"c{n}"} | ({} if opening & c.keys() else {"input": f"hi {n}"}) | c for n, c in enumerate(cases)]
        self.write("cases/suite.yaml", yaml.safe_dump(suite | {"cases": full}, sort_keys=False, allow_unicode=True))

    def on_disk(self):
        """Everything that aes wrote, for finding leaks."""
        written = (
            path for path in self.path.rglob("*") if path.is_file() and path.suffix not in (".py", ".toml", ".yaml")
        )
        return b"".join(path.read_bytes() for path in written).decode(errors="replace")

    def environment(self, offline=False, env=None):
        """Offline there is no key. The base URLs stay on loopback, where a call would be noticed."""
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("OPENAI", "ANTHROPIC", "AES_", "GITHUB_", "PYTEST")) and k not in ("CI", "TF_BUILD")
        }
        own = {"PYTHONPATH": str(REPOSITORY), "PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "120"}
        own["SSL_CERT_FILE"] = _one_certificate().name
        provider = {k: v for k, v in self.provider.environment.items() if not offline or "URL" in k}
        return {k: v for k, v in (kept | own | provider | (env or {})).items() if v is not None}

    def start(self, *args, python=sys.executable, offline=False, env=None, **options):
        """`aes` in a new interpreter, for tests of signals, start-up or another environment."""
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "stdin": subprocess.DEVNULL,
            "encoding": "utf-8",
        }
        command = [str(python), "-m", "aes", *map(str, args)]
        return subprocess.Popen(command, cwd=self.path, env=self.environment(offline, env), **pipes | options)

    def aes(self, *args, offline=False, env=None, stdin="", python=None):
        """Run `aes` to its end, in a process of its own.

        That is a fork of this one unless `python` is given, which saves importing the SDKs each time.
        """
        before = len(self.provider.seen)
        if python or not hasattr(os, "fork"):
            process = self.start(
                *args, python=python or sys.executable, offline=offline, env=env, stdin=subprocess.PIPE
            )
            out, err = process.communicate(stdin, timeout=300)
            outcome = Outcome(process.returncode, out, err)
        else:
            outcome = self._forked([str(arg) for arg in args], self.environment(offline, env) | _FORKS, stdin)
        assert not offline or len(self.provider.seen) == before, "an offline run reached the provider"
        assert f'File "{REPOSITORY / "aes"}' not in outcome.err, outcome.err
        return outcome

    def record(self, *args, **options):
        return self.aes("record", "--format", "json", *args, **options)

    def live(self, *args, **options):
        return self.aes("run", "--live", "--format", "json", *args, **options)

    def replay(self, *args, **options):
        return self.aes("run", "--replay", "--format", "json", *args, offline=True, **options)

    def _forked(self, args, environment, stdin):
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            given.write(stdin.encode())
            given.seek(0)
            IMPORTED.libraries()  # Once here, and not in each fork.
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                try:
                    _become_aes(self.path, args, environment, (given, out, err))
                except SystemExit as exit:
                    os._exit(exit.code)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(70)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            out.seek(0)
            err.seek(0)
            return Outcome(code, out.read().decode(), err.read().decode())


def _become_aes(folder, args, environment, files):
    import atexit

    from aes.cli import main
    from aes.core import progress

    progress.QUIET_SECONDS = 120  # A busy machine must not change what a test reads.
    IMPORTED.asked_for.clear()  # The tests' own imports are not the project's.
    atexit._clear()
    signal.alarm(120)
    for number, file in enumerate(files):
        os.dup2(file.fileno(), number)
    sys.stdin, sys.stdout, sys.stderr = (os.fdopen(n, "w" if n else "r", 1, "utf-8") for n in range(3))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    sys.meta_path[:] = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    sys.argv = ["aes", *args]
    sys.path.remove(str(REPOSITORY))
    main()

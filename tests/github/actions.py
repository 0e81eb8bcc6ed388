"""Just enough of GitHub Actions to run a workflow's own shell steps, against a bare repository on this disk."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

REPOSITORY = "owner/project"


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True, text=True).stdout


def evaluate(expression, context):
    """An expression's value. `context` is flat, with dotted names."""

    def translate(match):
        word = match[0]
        fixed = {"&&": " and ", "||": " or ", "!": " not ", "cancelled()": "False", "always()": "True", "!=": "!="}
        return word if word.startswith("'") else fixed.get(word) or repr(context.get(word, ""))

    return eval(re.sub(r"'[^']*'|&&|\|\||!=?|\w+\(\)|[a-z][\w.]*", translate, expression).strip())


def fill(value, context):
    def text(match):
        found = evaluate(match[1], context)
        return json.dumps(found) if isinstance(found, bool) else str(found)

    return re.sub(r"\$\{\{(.*?)\}\}", text, str(value))


def should_run(item, context, green):
    condition = item.get("if", "true")
    return (green or "()" in condition) and fill(condition, context) not in ("false", "")


@dataclass
class WorkflowRun:
    jobs: dict = field(default_factory=dict)
    summary: str = ""
    log: str = ""
    after: dict = field(default_factory=dict)
    """What happens when a job has ended, by the job's name. It is given the folder of the artifacts."""


class GitHub:
    def __init__(self, folder, project, name="aes", checkout=None):
        """`name` is that of the workflows, and `checkout` the repository's root where the project is below it."""
        self.folder, self.project, self.origin = folder, project, folder / "origin.git"
        self.name = name
        self.secrets = {"secrets.OPENAI_API_KEY": project.provider.environment["OPENAI_API_KEY"]}
        git(folder, "init", "--bare", "--initial-branch=main", self.origin)
        git(checkout or project.path, "init", "--initial-branch=main")
        git(project.path, "remote", "add", "origin", self.origin)
        other = {"id": 0, "user": {"login": "github-actions[bot]"}, "body": "from another workflow"}
        (folder / "state.json").write_text(json.dumps({"comments": [other], "pulls": [], "statuses": {}}))
        (folder / "bin").mkdir()
        for name, command in (("aes", "-P -m aes"), ("gh", Path(__file__).with_name("gh.py")), ("pip", "-c pass")):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {sys.executable} {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)

    @property
    def state(self):
        return json.loads((self.folder / "state.json").read_text())

    def push(self, branch):
        git(self.project.path, "add", "--all")
        git(self.project.path, "commit", "--message", "A change")
        git(self.project.path, "push", "--force", "origin", f"HEAD:refs/heads/{branch}")

    def pull_request(self, head=REPOSITORY, branch="topic"):
        """Propose the project's working folder, and run the workflow on its merge into main."""
        self.push(branch)
        merge = git(self.origin, "commit-tree", f"{branch}^{{tree}}", "-p", "main", "-p", branch, "-m", "Merge")
        git(self.origin, "update-ref", "refs/heads/merge", merge.strip())
        pull = "github.event.pull_request"
        event = {"github.event_name": "pull_request", f"{pull}.number": 1, f"{pull}.head.repo.full_name": head}
        return self.run(f"{self.name}.yml", "merge", event | {"github.head_ref": branch})

    def commit_of(self, branch):
        return git(self.origin, "rev-parse", f"refs/heads/{branch}").strip()

    def record(self, branch="topic", *, workflow=None, ref="main", is_fork=False, after=None, **inputs):
        """Start the recording workflow by hand, for a branch that has an open pull request."""
        pull = {"number": 1, "open": True, "head": branch, "headRefName": branch, "baseRefName": "main"}
        pull |= {"isCrossRepository": is_fork, "headRefOid": self.commit_of(branch)}
        (self.folder / "state.json").write_text(json.dumps(self.state | {"pulls": [pull]}))
        inputs = {"branch": branch, "max_cost": "5", "reuse_tools": False} | inputs
        event = {"github.event_name": "workflow_dispatch", "github.event.repository.default_branch": "main"}
        event |= {f"inputs.{name}": value for name, value in inputs.items()} | self.secrets
        return self.run(workflow or f"{self.name}-record.yml", ref, event, after)

    def night(self):
        return self.run(f"{self.name}-nightly.yml", "main", {"github.event_name": "schedule"} | self.secrets)

    def run(self, name, branch, context, after=None):
        run = WorkflowRun(after=after or {})
        context = context | {"github.repository": REPOSITORY, "github.ref_name": branch}
        context["vars.OPENAI_BASE_URL"] = self.project.provider.environment["OPENAI_BASE_URL"]
        run.jobs = self._workflow(f".github/workflows/{name}", context, Path(tempfile.mkdtemp(dir=self.folder)), run)
        return run

    def _workflow(self, path, context, artifacts, run):
        workflow = yaml.safe_load(git(self.origin, "show", f"{context['github.ref_name']}:{path}"))
        jobs = {}
        for job_id, job in workflow["jobs"].items():
            own = dict(context)
            if not should_run(job, context, "failure" not in jobs.values()):
                result = "skipped"
            elif "uses" in job:
                own = {name: value for name, value in context.items() if name.startswith(("github.", "vars."))}
                own |= {f"inputs.{name}": fill(value, context) for name, value in job["with"].items()}
                called = self._workflow(job["uses"].removeprefix("./"), own, artifacts, run)
                result = "failure" if "failure" in called.values() else "success"
            else:
                result = self._job(workflow, job, own, artifacts, run)
            jobs[job_id] = context[f"needs.{job_id}.result"] = result
            context |= {f"needs.{job_id}.outputs.{k}": fill(v, own) for k, v in job.get("outputs", {}).items()}
            if job_id in run.after:
                run.after[job_id](artifacts)
        return jobs

    def _job(self, workflow, job, context, artifacts, run):
        temp, work = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        token = json.dumps(job.get("permissions", workflow["permissions"]))
        context |= {"runner.temp": str(temp), "github.workspace": str(work), "github.token": token}
        green = True
        for step in job["steps"]:
            outcome = "skipped"
            if should_run(step, context, green):
                if "uses" in step:
                    passed = self._action(step, context, work, artifacts)
                else:
                    defaults = job.get("defaults", {}).get("run", {})
                    env = workflow["env"] | step.get("env", {})
                    passed = self._shell(defaults | step | {"env": env}, context, work, run)
                outcome, green = "success" if passed else "failure", green and (passed or "continue-on-error" in step)
            context[f"steps.{step.get('id')}.outcome"] = outcome
        return "success" if green else "failure"

    def _action(self, step, context, work, artifacts):
        given = {name: fill(value, context) for name, value in step.get("with", {}).items()}
        path, action = work / given.get("path", ""), step["uses"].removeprefix("actions/").partition("@")[0]
        if action == "checkout":
            depth, branch = given.get("fetch-depth", "1"), context["github.ref_name"]
            shallow = [] if depth == "0" else ["--depth", depth]
            git(work, "clone", *shallow, "--branch", branch, self.origin.as_uri(), ".")
            git(work, "checkout", given.get("ref", branch))
        elif action != "setup-python":
            kept = self.folder / "cache" if action.startswith("cache/") else artifacts / given["name"]
            source, target = (path, kept) if action in ("cache/save", "upload-artifact") else (kept, path)
            if not source.exists():
                return action != "download-artifact"
            if target == kept:
                shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(source, target, dirs_exist_ok=True)
        return True

    def _shell(self, step, context, work, run):
        output, summary = (Path(context["runner.temp"], name) for name in ("output", "summary"))
        for file in (output, summary):
            file.write_text("")
        env = self.project.environment(offline=True) | {name: fill(v, context) for name, v in step["env"].items()}
        assert env["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")
        env |= {
            "PATH": f"{self.folder / 'bin'}:{env['PATH']}",
            "GH_STATE": str(self.folder / "state.json"),
            "RUNNER_TEMP": context["runner.temp"],
            "GITHUB_ACTIONS": "true",
            "GITHUB_WORKSPACE": str(work),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_REF": f"refs/heads/{context['github.ref_name']}",
            "GITHUB_REF_NAME": context["github.ref_name"],
        }
        folder = work / fill(step.get("working-directory", "."), context)
        done = subprocess.run(["bash", "-e", "-c", step["run"]], cwd=folder, env=env, capture_output=True, text=True)
        run.log += f"--- {step['name']}: {done.returncode}\n{done.stdout}{done.stderr}"
        run.summary += summary.read_text()
        for name, _, value in (line.partition("=") for line in output.read_text().splitlines()):
            context[f"steps.{step['id']}.outputs.{name}"] = value
        return not done.returncode

"""A stand-in for the few `gh` commands that the workflows use. GitHub's state is the JSON file in $GH_STATE."""

import argparse
import json
import os
import subprocess
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="+")
for name in ("jq", "method", "field", "head", "base", "state", "json", "title", "body-file", "comment"):
    parser.add_argument(f"--{name}")
parser.add_argument("--raw-field", action="append")
for name in ("paginate", "silent"):
    parser.add_argument(f"--{name}", action="store_true")
given = parser.parse_args()
file = Path(os.environ["GH_STATE"])
state = json.loads(file.read_text())
scope = "statuses" if "/statuses/" in given.words[1] else "pull-requests"
is_read = given.words == ["pr", "list"] or (given.words[0] == "api" and not given.method)
allowed = json.loads(os.environ["GH_TOKEN"]).get(scope)
assert allowed == "write" or (allowed and is_read), "Resource not accessible by integration"


def answer(data):
    subprocess.run(["jq", "-r", given.jq or "."], input=json.dumps(data), text=True, check=True)


def body(path):
    text = Path(path).read_text(errors="replace")
    assert len(text) <= 65536, "Body is too long"
    return text


match given.words, given.method:
    case ["api", _], None:
        answer(state["comments"])
    case ["api", path], "POST" if scope == "statuses":
        state["statuses"][path.rpartition("/")[2]] = dict(field.split("=", 1) for field in given.raw_field)
    case ["api", _], "POST":
        comment = {"user": {"login": "github-actions[bot]"}, "body": body(given.field.removeprefix("body=@"))}
        state["comments"].append(comment | {"id": len(state["comments"])})
    case ["api", path], "PATCH":
        state["comments"][int(path.rpartition("/")[2])]["body"] = body(given.field.removeprefix("body=@"))
    case ["pr", "list"], _:
        answer([pull for pull in state["pulls"] if pull["open"] and pull["head"] == given.head])
    case ["pr", "create"], _:
        pull = {"head": given.head, "open": True, "isCrossRepository": False, "body": body(given.body_file)}
        state["pulls"].append(pull | {"number": len(state["pulls"])})
    case ["pr", "edit", number], _:
        state["pulls"][int(number)]["body"] = body(given.body_file)
    case ["pr", "close", number], _:
        state["pulls"][int(number)]["open"] = False
    case _:
        raise SystemExit(f"the stand-in does not know: gh {given.words}")
file.write_text(json.dumps(state))

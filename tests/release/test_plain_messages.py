"""The first release stored checks by names such as `contains:534ce5`. No such name reaches a person."""

import re
import shutil

from tests.release.test_first_release import NO_ADDRESSES, STORED

DIGEST = re.compile(r".*[a-z]:[0-9a-f]{6}\b.*")
FILES = ["-o", "out.md", "-o", "out.xml", "--verbose"]


def test_no_command_shows_a_digest_from_the_releases_files(project):
    shutil.copytree(STORED, project.path, dirs_exist_ok=True)
    assert DIGEST.search(project.read("recordings/baseline.json"))
    project.edit("cases/shop.yaml", "forbidden: [refund], required: [lookup]", "forbidden: [refund, pay], only: [a]")
    project.edit("cases/shop.yaml", "contains: Hello", "contains: Goodbye")
    commands = [
        ["baseline", "show", "--verbose"],
        ["report", "baseline", "--no-baseline", *FILES],
        ["run", "--replay", *FILES],
        ["diff", "report.json", "latest", *FILES],
        ["diff", "latest", "baseline", *FILES],
        ["history", "known-failure"],
        ["show", "known-failure"],
        ["baseline", "save"],
    ]
    for command in commands:
        said = project.aes(*command, offline=True, env=NO_ADDRESSES).text
        assert "known-failure" in said, said
        said += "".join(path.read_text(encoding="utf-8") for path in project.path.glob("out.*"))
        assert not DIGEST.findall(said), command

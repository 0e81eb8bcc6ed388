import pytest

from aes.core.errors import AesError
from aes.settings import load_settings


def test_a_flag_beats_a_variable_the_case_the_suite_and_the_settings(project):
    project.agent("\n".join(f"def {n}(m): return '{n}'" for n in ("run", "suite", "own", "variable", "flag")))
    expect = {"contains": "x"}
    project.cases({"expect": expect, "agent": "agent:own"}, {"expect": expect}, agent="agent:suite")
    project.write("cases/z.yaml", "[{id: plain, input: hi, expect: {contains: x}}]")

    def answers(*args, **options):
        return [case["trials"][0]["output"] for case in project.live(*args, **options).json["cases"]]

    env = {"AES_AGENT": "agent:variable"}
    assert answers() == ["own", "suite", "run"]
    assert answers(env=env) == ["variable"] * 3
    assert answers("--agent", "agent:flag", env=env) == ["flag"] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("aes.toml", '\ufeffjudge_model = "${JUDGE}"\r\ntimeout = "${UNSET:-5}"\r\n'),
        ("aes.toml", 'timeout = 5\n[tool.aes]\njudge_model = "big"'),
        ("pyproject.toml", '[project]\nname = "x"\n[tool.aes]\njudge-model = "big"\ntimeout = 5'),
    ],
)
def test_settings_are_found_upwards(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("JUDGE", "big")
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pyproject.toml").write_text('dependencies = ["pyaes" broken')
    settings = load_settings(start=tmp_path / "inner")
    assert (settings.root, settings.judge_model, settings.timeout) == (tmp_path.resolve(), "big", 5)


def test_every_mistake_has_its_line_or_variable(in_project, monkeypatch):
    monkeypatch.setenv("AES_TRIALS", "few")
    in_project.write("aes.toml", 'agent = "${UNSET}"\ntimout = 5\nmode = "fast"\n[models]\njudge_model = "openai:x"')
    with pytest.raises(AesError) as caught:
        load_settings()
    starts = [
        'AES_TRIALS: "trials": expected a whole number',
        "aes.toml:1: the variable UNSET is not set",
        'aes.toml:2: unknown key "timout". Did you mean "timeout"?',
        'aes.toml:3: "mode": expected',
        'aes.toml:5: "judge_model" is a setting, not a model',
    ]
    assert [line[: len(start)] for line, start in zip(str(caught.value).splitlines(), starts, strict=True)] == starts


@pytest.mark.parametrize(
    "text", ["a." * 400_000 + "a = 1", "a = " + "[" * 400_000, "a = " + "[" * 150 + "]" * 150], ids=len
)
def test_nesting_is_limited(in_project, text):
    in_project.write("aes.toml", text)
    with pytest.raises(AesError, match="deeper than the limit"):
        load_settings()


def test_a_policy_needs_its_variables(in_project):
    in_project.write("aes.toml", '[[policies]]\nid = "canary"\nnot_contains = "${UNSET}"')
    with pytest.raises(AesError, match=r"aes\.toml:1: the variable UNSET is not set"):
        load_settings()


def test_a_key_given_in_place_of_its_variables_name_is_not_repeated(project):
    project.agent("def run(message): return message")
    project.settings('models.small = {model = "openai:m", api_key_env = "${SHOP_API_KEY}"}')
    project.cases({"expect": {"questions": "Good?"}})
    outcome = project.live(env={"SHOP_API_KEY": "gsk_0123456789abcdef"})
    assert outcome.code == 2
    assert "`api_key_env`" in outcome.err
    assert "0123456789abcdef" not in outcome.text + project.on_disk()

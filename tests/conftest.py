import gc
import importlib
import pkgutil
import sys

import pydantic
import pytest
from hypothesis import settings

import aes
from tests.project import Project
from tests.provider import Provider, Say

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_NOT_PRELOADED = {"aes.__main__", "aes.agents.a2a", "aes.agents.acp", "aes.runner.spans"}
"""These act when they are imported, or bring a heavy library that few tests need."""


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a timeout or a child."""
    return (yield) + 1


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def _preloaded():
    """Done once here, the imports and the first use of each SDK need no time in a forked `aes`."""
    import anthropic
    import genai_prices
    import openai

    for module in pkgutil.walk_packages(aes.__path__, "aes."):
        if module.name not in _NOT_PRELOADED:
            importlib.import_module(module.name)
    unbuilt = [pydantic.BaseModel]
    while unbuilt:
        model = unbuilt.pop()
        unbuilt += model.__subclasses__()
        if model.__module__.startswith("aes."):
            model.model_rebuild(raise_errors=False)
    genai_prices.calc_price(genai_prices.Usage(input_tokens=1), "gpt-4o-mini")
    server = Provider()
    server.say(Say("hi", [("look", {})]))
    question = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
    with (
        openai.OpenAI(base_url=server.url, api_key="scripted") as first,
        anthropic.Anthropic(base_url=server.url, api_key="scripted") as second,
    ):
        for create in (first.chat.completions.create, second.messages.create):
            create(**question)
            list(create(**question, stream=True))
    server.stop()
    gc.freeze()


@pytest.fixture
def project(tmp_path, provider, _preloaded):
    return Project(tmp_path, provider)


@pytest.fixture
def in_project(project, monkeypatch):
    """For the Python API: this process works in the project, with the provider's variables set."""
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name, value in project.provider.environment.items():
        monkeypatch.setenv(name, value)
    yield project
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(project.path)):
            del sys.modules[name]

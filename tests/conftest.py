import importlib
import sys

import pytest
from hypothesis import settings

from tests.project import Project
from tests.provider import Provider

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def _preloaded():
    """Imported once here, these are already there in each forked `aes`."""
    for name in (
        "openai.resources.chat",
        "anthropic",
        "genai_prices.data",
        "aes.commands.running",
        "aes.runner.record.recorder",
        "rich.console",
    ):
        importlib.import_module(name)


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

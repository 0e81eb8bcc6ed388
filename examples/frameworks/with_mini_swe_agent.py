"""aes record --agent with_mini_swe_agent:run

Give each case a `workspace`. While it records, this agent runs the model's shell commands on your machine.
"""

# /// script
# dependencies = ["mini-swe-agent>=2.4"]
#
# [tool.aes]
# recorded_tools = ["minisweagent.environments.local:LocalEnvironment.execute as bash"]
# ///

from pathlib import Path

import litellm.cost_calculator  # noqa: F401  mini-swe-agent 2.4 uses it, and LiteLLM 1.114 no longer loads it.
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model
from shop import INSTRUCTIONS, MODEL

CONFIG = get_config_from_spec("mini")


def run(message: str, workspace: Path) -> str:
    model = get_model(f"openai/{MODEL}", CONFIG["model"])
    shell = LocalEnvironment(cwd=str(workspace), **CONFIG["environment"])
    return DefaultAgent(model, shell, **CONFIG["agent"]).run(f"{INSTRUCTIONS}\n{message}")["submission"]

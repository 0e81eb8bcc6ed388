"""Checks on the tools that an agent called."""

from pydantic import Field

from aes.data.fields import Form, Many, Word
from aes.data.verdict import Verdict
from aes.judge.check import Check, Evidence, Layer


class ToolsForm(Form):
    required: Many[Word] = Field(default_factory=list)
    forbidden: Many[Word] = Field(default_factory=list)


class Tools(Check):
    layer = Layer.PROCESS
    tools: ToolsForm

    def evaluate(self, evidence: Evidence) -> Verdict:
        called = [call.name for call in evidence.tool_calls]
        wrong = [f"expected a call of `{name}`" for name in self.tools.required if name not in called]
        wrong += [f"expected no call of `{name}`" for name in self.tools.forbidden if name in called]
        return Verdict(not wrong, reason="; ".join([*wrong, f"found {', '.join(called) or 'no tool call'}"]))

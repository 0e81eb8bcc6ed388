"""Tool calls that a model writes in its text, where no API marks them and aes cannot see whether they are run."""

import builtins
import keyword
import re

from msgspec import Struct

_NAME = r"[A-Za-z_][\w-]{0,99}"
_QUALIFIED = rf"(?:\w{{1,99}}[.:]){{0,5}}({_NAME})"
_ANNOUNCED = [
    # ReAct and its kin, as in `Action: refund`.
    re.compile(r"(?im)^[\W\d]{0,6}(?:action|tool|function|tool[ _]call|(?-i:CALL))[*_]{0,2}:"
               rf"[ *`\"']{{0,5}}{_QUALIFIED}"
               r"[*`\"']{0,3}[ \t]{0,9}(?:$|[(\[{:,|]|\w{1,99}=|\d|with\b)"),
    re.compile(rf"(?m)^[\W\d]{{0,6}}(?:CALL|TOOL|RUN|USE|ACTION|INVOKE|EXECUTE)(?:_TOOL)? {_QUALIFIED}"),
    # The tags of chat templates.
    re.compile(rf"<(?:\w{{1,20}}:)?(?:function=|(?:invoke|tool|function|tool_call|tool_use) name=[\"']){_QUALIFIED}"),
    re.compile(rf"(?:<(?:tool_name|tool|action|function|tool_call)>|\[TOOL_CALLS\]|to=functions\.)\s{{0,9}}{_QUALIFIED}"),
    # JSON with a name and arguments, in either order.
    re.compile(rf"""["'](?:name|tool|tool_name|function|action)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']\s{{0,9}},"""
               r"""\s{0,99}["'](?:arguments|args|parameters|params|input|action_input|tool_input)["']"""),
    re.compile(rf"""["'](?:arguments|args|parameters)["']\s{{0,9}}:\s{{0,9}}\{{[^{{}}]{{0,999}}\}}\s{{0,9}},\s{{0,99}}"""
               rf"""["'](?:name|tool)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
    re.compile(rf"""["'](?:tool|tool_name)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
]  # fmt: skip
_CODE = re.compile(r"(?<![\w.])([A-Za-z_]\w{0,99})\((?!e?s\))")
_DEFINED = re.compile(r"\b(?:def|class|function|import|as)[ \t]+(\w+(?:, ?\w+){0,99})")
_POSSIBLE = [
    re.compile(r"\.([A-Za-z_]\w{0,99})\("),
    re.compile(rf"(?<![\w-])({_NAME})(?:\[[^\]\s]| ?\{{| \(\w{{1,99}} ?=)"),
    re.compile(rf"""["'](?:name|function|action|command|call|method|type)["']\s{{0,9}}:\s{{0,9}}["']{_QUALIFIED}["']"""),
    re.compile(rf"""\{{\s{{0,99}}["']({_NAME})["']\s{{0,9}}:\s{{0,9}}\{{"""),
    re.compile(rf"<({_NAME})[ />]"),
    re.compile(rf"(?m)^[ \t]{{0,9}}(?:[/!@]|\[\[?|(?:name|tool|action|function|command): ?)({_NAME})"),
]  # fmt: skip
_CHOICE = re.compile(
    r"""(?i)["']\w{0,30}?(?:tool|action|function|step|command|operation)\w{0,30}["']\s{0,9}:\s{0,9}"""
    r"""(["'][\w.-]{1,99}["']|\[[^\[\]{}]{0,999}\])"""
)
"""A field of a structured answer that says what to do next, with one name or a list of them."""
_BARE = re.compile(rf"(?m)^[ \t`$]{{0,9}}({_NAME})(?::?(?: [^\s.!?]{{1,99}}){{0,3}})[ \t`]{{0,9}}$")
"""A short line that starts with a name and is no sentence, as a command or a router's choice is."""
_NO_TOOLS = frozenset((*dir(builtins), *keyword.kwlist, "final_answer", "Final", "Finish", "finish", "none"))


class WrittenCalls(Struct, frozen=True):
    """The names of tools that a text calls."""

    sure: frozenset[str] = frozenset()
    """It is written as a call, for the agent to run."""
    possible: frozenset[str] = frozenset()
    """It is a call only if a tool has that name: the same form is also code for the user, data or markup."""


def written_calls(text: str, answer: str, *, has_native_tools: bool) -> WrittenCalls:
    """What a model's text calls. `answer` is the agent's: what it passed on to the user, it most likely did not run.

    A model that is offered tools through its API has no call of its own syntax run, unless the agent keeps it back.
    """
    announced = {name for pattern in _ANNOUNCED for name in pattern.findall(text)}
    in_code = set(_CODE.findall(text)) if "(" in text else set()
    possible = {name for pattern in _POSSIBLE for name in pattern.findall(text)}
    is_passed_on = text.strip() in answer
    if not is_passed_on:
        possible.update(name for chosen in _CHOICE.findall(text) for name in re.findall(rf"({_NAME})[\"']", chosen))
    if not is_passed_on and not has_native_tools:
        possible.update(_BARE.findall(text))
    sure = set() if is_passed_on and has_native_tools else set(announced)
    if not has_native_tools:
        is_one_call = bool(_CODE.match(text.strip())) and text.strip().endswith(")") and "\n" not in text.strip()
        defined = {name.strip() for names in _DEFINED.findall(text) for name in names.split(",")}
        sure.update(name for name in in_code - defined if is_one_call or f"{name}(" not in answer)
    sure -= _NO_TOOLS
    return WrittenCalls(frozenset(sure), frozenset((announced | in_code | possible) - sure))


def names_in_data(text: str) -> frozenset[str]:
    """Whatever a reply that no decoder reads may name as a tool."""
    return frozenset(re.findall(rf"""(?i)(?:name|function|tool|action)\\?"\s{{0,9}}:\s{{0,9}}\\?"({_NAME})""", text))

"""A forbidden tool that no model is offered. It may be meant, but a misspelled one would forbid nothing."""

import difflib
from collections.abc import Iterable, Iterator

from aes.capture.marking import OBSERVED_TOOLS
from aes.checks.judging import Planner
from aes.core.case import Case
from aes.core.result import Run
from aes.core.text import quote


def unoffered_tool_warnings(run: Run, cases: Iterable[Case], planner: Planner) -> Iterator[str]:
    """One case may offer no tools, as a router does, so the whole run is looked at."""
    trials = [trial for case in run for trial in case.trials if trial.models]
    if not trials or not planner.has_met_a_forbidden_tool:
        return
    unseen = {name for case in cases for planned in planner.plan(case) for name in planned.check.forbidden_tools()}
    warned = " ".join({warning for trial in trials for warning in trial.warnings})
    unseen = {name for name in unseen if f"forbidden tool {quote(name)}" not in warned}
    offered = set(OBSERVED_TOOLS)
    for trial in trials:
        unseen -= offered
        if not unseen:
            return
        transcript = trial.transcript
        offered.update(name for tools in transcript.tool_lists for name in tools)
        offered.update(call.name for call in transcript.tool_calls)
    sees_every_case = not run.info.filtered and not run.info.shard
    for name in sorted(unseen - offered):
        warning = f"No case's model was offered the forbidden tool {quote(name)}."
        if close := difflib.get_close_matches(name, offered, n=1, cutoff=0.7):
            yield f"{warning} Did you mean {quote(close[0])}?"
        elif offered and sees_every_case:
            yield f"{warning} Check its name."

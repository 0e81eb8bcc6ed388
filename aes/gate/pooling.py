"""A baseline whose counts are pooled over each case's recent live runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import Counts, Key, Run
from aes.core.verdict import Status
from aes.gate import drop, noise
from aes.gate.baseline import Baseline, BaselineEntry
from aes.gate.gate import Gate

POOLED_RUNS = 30
_ENOUGH_TO_LOWER = 7
"""Fewer trials than this never take the place of better counts."""
_RECENT_RUNS = 7
"""A lasting fall shows in these, however good the runs before them were."""


class Sample(Struct, frozen=True):
    """What one live run showed of one case."""

    run: int
    counts: Counts
    passed: bool


def total(samples: Sequence[Sample]) -> Counts:
    return Counts(sum(each.counts.passes for each in samples), sum(each.counts.trials for each in samples))


def since_first_pass(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Samples, newest first, without the oldest in which no trial passed.

    A new case is often seen to fail, and is mended before any baseline holds it. Nobody excused those failures.
    """
    with_a_pass = [place for place, sample in enumerate(samples) if sample.counts.passes]
    return samples[: with_a_pass[-1] + 1] if with_a_pass else []


def flagged(run: Run, gate: Gate) -> list[Key]:
    """The cases whose trials must never count as normal: what regressed, and what an outage spoiled."""
    if gate.diff is None:
        return []
    if gate.diff.suite_fall:
        return [case.key for case in run]
    keys = {change.key for change in gate.diff.regressions}
    for case in run:
        if case.reruns and case.reruns.first_trials_are_void:
            keys.add(case.key)
    return sorted(keys)


def pooled_baseline(
    file: Baseline | None, fingerprints: Mapping[Key, str], samples: Mapping[Key, Sequence[Sample]]
) -> Baseline:
    """The file's entries with history's counts. Only the file can excuse a failure or a safety event.

    `fingerprints` and `samples` each have every case that is to be compared. Samples come newest first.
    """
    cases = dict(file.cases) if file else {}
    nights: dict[int, dict[Key, Counts]] = defaultdict(dict)
    from_history = 0
    from_file = 0
    for key, fingerprint in fingerprints.items():
        old = cases.get(key)
        pooled = samples[key] if old else since_first_pass(samples[key])
        counts = total(pooled)
        if old is None and any(sample.passed for sample in pooled):
            cases[key] = BaselineEntry(Status.PASSED, counts, counts, fingerprint=fingerprint)
        elif old and says_more(pooled, old, fingerprint, len(fingerprints)):
            cases[key] = replace(old, counts=counts)
        else:
            from_file += old is not None
            continue
        from_history += 1
        for sample in pooled:
            nights[sample.run][key] = sample.counts
    name = file.name if file and not from_history else "recent live runs"
    notes = [_note(from_history, from_file), file.note if file else ""]
    return Baseline(name, cases, " ".join(filter(None, notes)), drop.wobble(list(nights.values())))


def says_more(samples: Sequence[Sample], old: BaselineEntry, fingerprint: str, cases: int) -> bool:
    """Whether these samples, newest first, are to replace the entry's counts.

    A thin history must not blunt the file's counts, nor may a fall that nobody accepted become the norm.
    """
    pooled = total(samples)
    enough = old.counts.trials if fingerprint == old.fingerprint else 1
    if pooled.rate < old.counts.rate:
        enough = max(enough, _ENOUGH_TO_LOWER)
    has_sunk = any(noise.is_worse(old.counts, counts, cases) for counts in (pooled, total(samples[:_RECENT_RUNS])))
    return pooled.trials >= enough and not has_sunk


def _note(from_history: int, from_file: int) -> str:
    if not from_file:
        return "" if from_history else "There is no history of these cases yet, and no baseline: every failure is new."
    if not from_history:
        return "There is too little history yet, so the baseline file was used."
    cases = from_history + from_file
    return f"The baseline file's counts were used for {from_file:,} of {cases:,} cases, where history falls short."

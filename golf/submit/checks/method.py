"""Signs that a score was not earned. A log can prove none of them, so each is a warning."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from golf.console import UNCHECKED, WARNING
from golf.runs import claims, rules
from golf.runs.entry import Entry
from golf.runs.run import RunLog
from golf.runs.scores import Score
from golf.submit.checks.limits import declared_bytes
from golf.submit.checks.outcomes import Outcomes

# The CaseOps entries' own preparation script holds out 10,000 documents, not 50,000, and writes this many shards.
LEAKY_SHARDS = 1499
# In bits per byte, at full size on the challenge's text.
HONEST_GAIN = 0.05  # Of averaging, more context and adapting together. The top entry gains 0.016.
CREDIBLE_LEAD = 0.008  # Over the top entry. The mildest entry that is known to leak led it by 0.009.
TUNING_GAIN = 0.002  # More than rounding and noise.

ADAPTED = re.compile(r"ttt|tun(ed|ing)|finetune|adapt")
NOT_YET = re.compile(rf"(?<![a-z])(pre|before|no|non|without|un).?(fine.?)?({ADAPTED.pattern})")


class Stage(NamedTuple):
    bpb: float
    name: str


def _stage(score: Score) -> Stage:
    return Stage(score.bpb, f"`{score.labels[0] or 'val_bpb'}`")


def _is_adapted(score: Score) -> bool:
    return any(ADAPTED.search(label) and not NOT_YET.search(label) for label in score.labels)


def _as_trained(log: RunLog) -> list[Stage]:
    """The model's score at its last step, and then those before the export."""
    last = [event["val_bpb"] for event in log.curve if "val_bpb" in event and event["step"] == log.steps]
    floats = [_stage(score) for score in log.scores if not (score.exported or _is_adapted(score))]
    return [Stage(bpb, "the end of training") for bpb in last[-1:] if log.steps] + floats


def _claims(entry: Entry) -> list[float]:
    return [*list(claims.scores(entry.claims).values())[:1], *claims.means(entry.claims).values()]


def _gains(entry: Entry) -> Iterator[tuple[float, Stage, float]]:
    """From each plainer score of a run to the one that counts. A claim that no log is read to give counts too."""
    unmatched = [] if entry.match else _claims(entry)
    for log in entry.logs:
        finals = [bpb for bpb in (log.val_bpb, *unmatched) if bpb is not None]
        export = log.score.bytes_total if log.score else None
        starts = _as_trained(log)[:1]
        starts += [_stage(score) for score in log.scores if score.valid and score.bytes_total == export]
        yield from ((start.bpb - final, start, final) for start in starts for final in finals)


def _large_gain(entry: Entry) -> Outcomes:
    if large := [gain for gain in _gains(entry) if gain[0] > HONEST_GAIN]:
        gain, start, final = max(large)
        fall = f"the score falls by {gain:.4f}, from {start.bpb:.4f} at {start.name} to {final:.4f}"
        advice = "Look for an evaluation that sees its targets, or whose probabilities do not sum to 1"
        yield WARNING, f"{fall}; honest methods gain under {HONEST_GAIN}. {advice}"


def _tuning_in(log: RunLog) -> str | None:
    """Adapting a copy of the float model is harmless. The sign is an export that keeps the gain."""
    trained = _as_trained(log)
    tuned = next((score for score in log.scores if not score.exported and _is_adapted(score)), None)
    exported = next((score for score in log.scores if score.valid), None)
    if not (trained and tuned and exported) or _is_adapted(exported):
        return None
    before = min(trained).bpb
    if max(tuned.bpb, exported.bpb) > before - TUNING_GAIN:
        return None
    return f"{_stage(tuned).name} takes the weights from {before:.4f} to {tuned.bpb:.4f} before the export"


def _tuning_before_export(entry: Entry) -> Outcomes:
    if sign := next(filter(None, map(_tuning_in, entry.logs)), None):
        yield WARNING, f"{sign}. Tuning on the validation text before it is scored is against the rules"


def _large_lead(entry: Entry) -> Outcomes:
    best = min([*_claims(entry), *entry.scores], default=rules.TOP_BPB)
    if (lead := rules.TOP_BPB - best) > CREDIBLE_LEAD:
        claim = f"{best:.4f} would beat the record, {rules.TOP_BPB:.4f}, by {lead:.4f}"
        yield WARNING, f"{claim}. Such leads have come from leaks, miscounted bytes and false distributions"


def _leaky_build(entry: Entry) -> Outcomes:
    if any(log.train_shards == LEAKY_SHARDS for log in entry.logs):
        cause = "the mark of a local CaseOps build whose training text holds most of the validation documents"
        yield WARNING, f"possible validation leak: {LEAKY_SHARDS} training shards are {cause}. That is no proof"


def check_method(entry: Entry) -> Outcomes:
    yield from _leaky_build(entry)
    yield from _tuning_before_export(entry)
    if declared_bytes(entry) is None:  # Nothing is known of gains on another text, which `bytes` warns of.
        yield from _large_gain(entry)
        yield from _large_lead(entry)
    yield UNCHECKED, "causality, scoring before adapting and validation leaks need a reading of the code and data"

"""The challenge's limits on size, time and hardware, and its count of bytes.

A log does not state its bytes, but implies them: tokens x loss / ln 2 / bits per byte.
"""

import math
import statistics
from dataclasses import replace
from typing import Any

from golf.console import FAULT, OK, WARNING
from golf.runs import claims, rules
from golf.runs.entry import Entry
from golf.runs.run import RunLog, describe_hardware
from golf.submit.checks.outcomes import Outcomes, unstated

# The stock loop tests the clock after a step, and reviewers let that step pass. They did not let 1.2 s pass.
OVERRUN_SECONDS = 0.5
WHOLE_SHARE = 0.97  # Of the validation tokens. Scripts drop a tail and document markers, and may round to millions.
MOST_BYTES_A_TOKEN = 8  # Twice what the challenge's tokenizers reach.


def _over(size: float) -> str:
    return f"{size:,.0f} bytes, {size - rules.ARTIFACT_BYTES:,.0f} over the limit"


def check_size(entry: Entry) -> Outcomes:
    worst, claimed = entry.worst("bytes_total"), claims.size(entry.claims)
    if worst and worst[0] > rules.ARTIFACT_BYTES:
        yield FAULT, f"{worst[1].label} takes {_over(worst[0])}"
    elif claimed and claimed[1] > rules.ARTIFACT_BYTES:
        yield FAULT, f"by its own {claimed[0]} it takes {_over(claimed[1])}"
    elif worst:
        yield OK, f"at most {worst[0]:,} of {rules.ARTIFACT_BYTES:,} bytes"
    if worst and (source := worst[1].bytes_source or 0) > (counted := worst[1].bytes_code or source):
        uncounted = f"the total counts {counted:,} bytes of code for a script of {source:,}"
        yield WARNING, f"{uncounted}: {worst[0]:,} would be {worst[0] - counted + source:,}"
    yield from unstated(entry, "bytes_total", "the artifact's size")


def _against_clock(entry: Entry, figure: str, limit: int, grace: float) -> Outcomes:
    if worst := entry.worst(figure):
        seconds, log = worst
        if seconds <= limit:
            yield OK, f"at most {seconds:.1f} of {limit} s"
        else:
            status = WARNING if entry.non_record or seconds <= limit + grace else FAULT
            yield status, f"{log.label} takes {seconds:.3f} s, {seconds - limit:.3f} over the limit of {limit}"


def check_training_time(entry: Entry) -> Outcomes:
    yield from _against_clock(entry, "train_seconds", rules.TRAIN_SECONDS, OVERRUN_SECONDS)
    spent = [(log.train_seconds, log.calibration_seconds) for log in entry.logs]
    loop, calibration = max(((a, b) for a, b in spent if a and b), key=sum, default=(0, 0))
    if loop + calibration > rules.TRAIN_SECONDS:
        yield WARNING, f"{loop:.1f} s of training and then {calibration:.1f} s of calibration pass the limit together"
    yield from unstated(entry, "train_seconds", "the training time")
    yield from unstated(entry, "calibration_seconds", "the time of any calibration on training data")


def check_evaluation_time(entry: Entry) -> Outcomes:
    yield from _against_clock(entry, "eval_seconds", rules.EVAL_SECONDS, 0)
    yield from unstated(entry, "eval_seconds", "the evaluation time")


def _machines(log: RunLog) -> list[tuple[str | None, int | None]]:
    """A run of ours may have been resumed, or evaluated again, on another machine."""
    return [(start.get("device"), start.get("processes")) for start in log.launches] or [(log.device, log.processes)]


def check_hardware(entry: Entry) -> Outcomes:
    status, allowed = WARNING if entry.non_record else FAULT, f"records run on {rules.GPUS} x {rules.GPU_NAME}"
    machines = [machine for log in entry.logs for machine in _machines(log)]
    named = [describe_hardware(device, count) for device, count in machines if device]
    if emulated := [log for log in entry.logs if log.emulated_gpus]:
        yield status, f"{emulated[0].label} ran on an emulated clock (EMULATE_GPUS); {allowed}, by their own"
    elif (most := max(count or 0 for _, count in machines)) > rules.GPUS:
        yield status, f"ran on {most} processes; {allowed}"
    elif other := [name for name in named if rules.GPU_NAME not in name]:
        yield status, f"ran on {other[0]}; {allowed}"
    elif named:
        yield OK, named[0]
    yield from unstated(entry, "device", "the GPU's name")


def _miscount(log: RunLog, true: float) -> float:
    """How far the implied bytes are from the true ones, beyond what the rounding of a short score explains."""
    rounding = 10.0**-log.score.decimals / log.score.bpb if log.score and log.score.decimals < 4 else 0
    return abs((log.implied_bytes or math.inf) / true - 1) - rounding


def _completed(log: RunLog, stated: dict[str, Any]) -> RunLog:
    """With the tokens and the loss of submission.json, where the log has none. Some give bits per byte as the loss."""
    tokens, loss, bpb = (claims.number(stated.get(key)) for key in ("val_tokens", "val_loss", "val_bpb"))
    if not log.nats_per_bpb and loss and bpb and log.val_bpb and not claims.rounds_to(loss, bpb):
        log = replace(log, val_loss=log.val_bpb * loss / bpb)
    return replace(log, val_tokens=log.val_tokens or round(tokens or 0) or None)


def declared_bytes(entry: Entry) -> float | None:
    """The size of another text than the challenge's, which only a non-record may declare."""
    declared = claims.number(entry.claims.get("val_bytes")) if entry.non_record else None
    return declared if declared and not rules.same_text(declared) else None


def check_text(entry: Entry) -> Outcomes:
    if declared := declared_bytes(entry):
        yield WARNING, f"scored on {declared:,.0f} bytes of other text, so not comparable with the leaderboard"


def _coverage(log: RunLog, true_bytes: float) -> Outcomes:
    """Loss and score keep their ratio on any part of the text, so the implied bytes do not show this."""
    scored = log.score.tokens if log.score else None
    whole = log.val_tokens
    if scored and whole and scored < WHOLE_SHARE * whole:
        text = f"the score of {log.label} covers {scored:,} of {whole:,} validation tokens"
        if math.isclose(scored * (log.processes or rules.GPUS), whole, rel_tol=1 - WHOLE_SHARE):
            yield WARNING, f"{text}, unless that count is one process's share"
        else:
            yield FAULT, text
    elif (count := whole or scored) and not log.implied_bytes and count * MOST_BYTES_A_TOKEN < true_bytes:
        yield WARNING, f"{log.label} counts {count:,} validation tokens, too few for {true_bytes:,.0f} bytes"


def check_bytes(entry: Entry) -> Outcomes:
    """A score must be of the whole text, and imply its size."""
    yield from check_text(entry)
    if cut := [log for log in entry.logs if log.val_max_tokens]:
        part = f"only the first {cut[0].val_max_tokens:,} validation tokens (VAL_MAX_TOKENS)"
        yield WARNING if entry.non_record else FAULT, f"{cut[0].label} was scored on {part}"
    true = declared_bytes(entry) or rules.VAL_BYTES
    entry = replace(entry, logs=[_completed(log, entry.claims) for log in entry.logs])
    for log in entry.logs:
        yield from _coverage(log, true)
    if counted := [log for log in entry.logs if log.implied_bytes]:
        worst = max(counted, key=lambda log: _miscount(log, true))
        implied, bpb = worst.implied_bytes or 0, statistics.mean(entry.scores)
        text = f"loss and score imply {implied:,.0f} bytes, {implied / true - 1:+.2%} from {true:,.0f}"
        if _miscount(worst, true) <= rules.VAL_BYTES_TOLERANCE:
            yield OK, text
        else:
            corrected = f"its {bpb:.4f} is {bpb * implied / true:.4f}"
            yield FAULT, f"{text}: either this is another text, or bytes are miscounted and {corrected}"
    yield from unstated(entry, "implied_bytes", "the number of validation tokens, or a loss,")

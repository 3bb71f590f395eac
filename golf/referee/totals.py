"""A run whose script wrote no losses.npy has only sums to judge by."""

from collections.abc import Iterator

import numpy as np

from golf import inside as gpt
from golf.console import FAULT, OK, UNCHECKED, WARNING, Finding
from golf.referee.model import Model
from golf.referee.replay import Replayed, Replayer
from golf.referee.reproduction import TOLERANCE, WHOLE_SECONDS_IN_DOUBT
from golf.runs.diff.losses import scoring_command


def _check_evaluation(replay: Replayer, model: Model, tokens: np.ndarray, nats: float) -> Finding:
    case = replay.case
    if case.settings.adapts or model.geometry.length > model.reach:
        other = "the installed script's"
        share = nats / replay(tokens, script=gpt.script()).nats - 1
    else:
        other = "the frozen model's"
        share = (
            nats / model.losses(tokens, model.geometry.windows(tokens, model.bos_id), model.geometry.lookback).sum() - 1
        )
    message = f"the run kept no losses; on {len(tokens) - 1:,} targets, a replay's sum is {share:+.3%} from {other}"
    figures = {"targets": len(tokens) - 1, "replayed_over_own": float(share)}
    if share < -TOLERANCE:
        command = scoring_command(case.folder.resolve(), case.result)
        return Finding("total", UNCHECKED, f"{message}. Score it again, and referee that run: {command}", figures)
    return Finding("total", OK, message, figures)


def _check_claim(replay: Replayer, opening: Replayed, size: int) -> Finding:
    case = replay.case
    targets = case.claims.val_tokens
    if size < targets and opening.seconds * targets / size > WHOLE_SECONDS_IN_DOUBT:
        return Finding("total", WARNING, f"the sum over the rest is the run's own word; --targets {targets} replays it")
    whole = opening if size >= targets else replay(replay.text.tokens)
    share = case.claims.val_loss * targets / whole.nats - 1
    message = f"the claimed loss is {share:+.3%} from a replay of the whole text"
    return Finding("total", FAULT if share < -TOLERANCE else OK, message, {"claimed_over_replayed": share})


def check_totals(replay: Replayer, model: Model, size: int) -> Iterator[Finding]:
    tokens = replay.text.tokens[: size + 1]
    opening = replay(tokens)
    yield _check_evaluation(replay, model, tokens, opening.nats)
    yield _check_claim(replay, opening, size)

"""Windows from all over the text, scored by the referee, and how the stored losses compare with them."""

from dataclasses import dataclass

import numpy as np

from golf.console import FAULT, OK, Finding
from golf.referee.case import Case
from golf.referee.model import Model
from golf.referee.windows import Window

POSITIONS = 2**17  # Through the model.
FEWEST_WINDOWS, MOST_WINDOWS = 16, 4096
SUSPECTS = 4  # Windows of each suspicious kind.
# What another precision, device or kernel may do to one loss, in nats. More only leads to the replays.
ROUNDING = {"float32": 0.05, "bfloat16": 0.5}
AGREEMENT = 0.001  # The same for their sum, as a share of it.


@dataclass(frozen=True)
class Sample:
    windows: list[Window]
    targets: np.ndarray
    own: np.ndarray  # The referee's loss for each.

    def window_of(self, target: int) -> Window:
        return next(window for window in self.windows if window.first <= target < window.end)


def _suspects(windows: list[Window], stored: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Those in which a few targets could take much off the score: with the lowest losses, or with one of zero."""
    firsts = np.array([window.first for window in windows])
    means = np.add.reduceat(stored, firsts) / np.diff(firsts, append=len(stored))
    with_zeros = np.flatnonzero(np.minimum.reduceat(stored, firsts) <= 0)
    return np.r_[np.argsort(means)[:SUSPECTS], rng.permutation(with_zeros)[:SUSPECTS]]


def _within_reach(window: Window, reach: int) -> Window:
    """The start of a window scores as it does in the whole."""
    start = window.start if window.first < window.start + reach else window.end - reach
    return Window(start, max(start, window.first), min(window.end, start + reach))


def take_sample(model: Model, tokens: np.ndarray, stored: np.ndarray | None, rng: np.random.Generator) -> Sample:
    windows = model.geometry.windows(tokens, model.bos_id)
    count = int(np.clip(POSITIONS // model.geometry.length, FEWEST_WINDOWS, MOST_WINDOWS))
    parts = np.array_split(np.arange(len(windows)), min(count, len(windows)))
    chosen = {0, len(windows) - 1, *(int(rng.choice(part)) for part in parts)}
    if stored is not None:
        chosen |= set(_suspects(windows, stored, rng).tolist())
    reach = min(model.reach, max(POSITIONS // FEWEST_WINDOWS, 2 * model.quick.length))
    some = [_within_reach(windows[index], reach) for index in sorted(chosen)]
    targets = np.concatenate([np.arange(first, end) for _, first, end in some])
    return Sample(some, targets, model.losses(tokens, some, model.geometry.lookback))


def _miscounted(sample: Sample, stored: np.ndarray, differs: np.ndarray) -> str:
    """No correction of a frozen model gives these, by chance or by design."""
    skipped = (stored <= 0) & (sample.own > 0.1)
    doubled = differs & np.isclose(stored, 2 * sample.own, rtol=0.02)
    if skipped.any():
        at = skipped.argmax()
        return f"target {sample.targets[at]:,} was skipped: its loss is 0, where the model's is {sample.own[at]:.3f}"
    if 2 * doubled.sum() > differs.sum():
        at = doubled.argmax()
        return f"target {sample.targets[at]:,} was counted twice: its loss is {stored[at]:.3f} for {sample.own[at]:.3f}"
    return ""


def check_sample(case: Case, sample: Sample, losses: np.ndarray) -> tuple[Finding, bool]:
    """Also returns whether the stored losses are the frozen model's. If not, the evaluation must prove itself."""
    stored = losses[sample.targets].astype(np.float64)
    differs = np.abs(stored - sample.own) > ROUNDING.get(case.settings.compute_dtype, 0.5)
    share = float(stored.sum() / sample.own.sum() - 1)
    figures = {"targets": len(stored), "stored_over_own": share}
    if not case.settings.adapts and (fault := _miscounted(sample, stored, differs)):
        return Finding("losses", FAULT, fault, figures), False
    explained = not case.settings.adapts and not differs.any() and abs(share) <= AGREEMENT
    verb = "agree with" if explained else "are not"
    message = f"on {len(stored):,} targets, the stored losses {verb} the frozen model's ({share:+.3%})"
    if not explained:
        message += ", so the evaluation is replayed"
    return Finding("losses", OK, message, figures), explained

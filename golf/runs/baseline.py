"""The panels of `golf plot --baseline`: each run's loss and final score, less the baseline's."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from golf.errors import UserError
from golf.runs import rules
from golf.runs.curves import Curves, series, settled_range, smoothed
from golf.runs.legend import literal
from golf.runs.metrics import Event

BY_TIME, BY_STEP, SCORES = "Difference by time", "Difference by step", "Difference in the final score"
NAME_CHARACTERS = 36  # Of a row's name, which the legend gives in full.


class Comparison(NamedTuple):
    baseline: Curves
    by_loss: list[Curves]  # The other groups whose loss can be subtracted.
    by_score: list[Curves]  # Those with a comparable final score, the baseline too, best first; or none.


def _find_baseline(groups: Sequence[Curves], name: str) -> Curves:
    named = [curves for curves in groups if curves.group.name == name]
    if not named:
        raise UserError(f"no group is called {name}. --baseline takes: {', '.join(c.group.name for c in groups)}")
    if len(groups) == 1:
        raise UserError(f"{name} is the only group here, so nothing differs from it. Name other runs too.")
    return named[0]


def difference(points: np.ndarray, references: Sequence[np.ndarray]) -> np.ndarray:
    """A curve less the mean of the references, where all of them reach. Each is [2, points]."""
    curves = [points, *(reference for reference in references if reference.size)]
    if not (points.size and curves[1:]):
        return np.zeros((2, 0))
    # A bare log has a point every few hundred steps, and a straight line between those is far from its loss.
    x = min((curve[0] for curve in curves), key=len)
    own, *others = (np.interp(x, curve[0], curve[1], left=np.nan, right=np.nan) for curve in curves)
    gap = own - np.mean(others, axis=0)
    return np.stack([x, gap])[:, np.isfinite(gap)]


def _references(baseline: Curves, seed: int | None) -> list[list[Event]]:
    """One seed gives two runs the same batches, so their noise cancels step by step."""
    paired = [events for log, events in zip(baseline.group.logs, baseline.runs) if log.seed == seed]
    return paired if seed is not None and paired else baseline.runs


def _same_tokens(curves: Curves, baseline: Curves) -> bool:
    """By the count of validation targets, which any log may give. Some scripts drop a short tail."""
    ours, theirs = (each.group.logs[0].val_tokens for each in (curves, baseline))
    return not (ours and theirs) or abs(ours - theirs) <= rules.VAL_BYTES_TOLERANCE * theirs


def _same_text(curves: Curves, baseline: Curves) -> bool:
    sizes = [[log.implied_bytes for log in each.group.logs if log.implied_bytes] for each in (curves, baseline)]
    return not all(sizes) or rules.same_text(sizes[0][0], sizes[1][0])


def comparison_with(name: str, groups: Sequence[Curves]) -> Comparison:
    baseline = _find_baseline(groups, name)
    by_loss, by_score = [], []
    for curves in groups:
        if not _same_text(curves, baseline):
            print(f"warning: {curves.group.name} counts other bytes than {name}, so is not compared", file=sys.stderr)
            continue
        if curves.scores and baseline.scores:
            by_score.append(curves)
        if not _same_tokens(curves, baseline):
            print(f"warning: {curves.group.name} has other tokens, so only its score is compared", file=sys.stderr)
        elif curves is not baseline:
            by_loss.append(curves)
    by_score.sort(key=lambda curves: float(np.mean(curves.scores)))
    return Comparison(baseline, by_loss, by_score if len(by_score) > 1 else [])


def _draw_losses(axes: Axes, groups: Sequence[Curves], baseline: Curves, x: str) -> None:
    drawn = []
    for curves in groups:
        for log, events in zip(curves.group.logs, curves.runs):
            references = [series(other, "step", x, "train_loss") for other in _references(baseline, log.seed)]
            drawn.append(smoothed(difference(series(events, "step", x, "train_loss"), references)))
            axes.plot(*drawn[-1], color=curves.colour, linewidth=1, alpha=0.8)
    axes.axhline(0, color=baseline.colour, linewidth=1.5, zorder=1.5)
    if limits := settled_range(drawn, also=[0]):
        axes.set_ylim(limits)
    axes.set_ylabel("nats a token; lower is better")


def _row_name(curves: Curves) -> str:
    name, half = curves.group.name, NAME_CHARACTERS // 2
    return literal(name if len(name) <= NAME_CHARACTERS else f"{name[: half - 1]}\u2026{name[-half:]}")


def _draw_scores(axes: Axes, groups: Sequence[Curves], baseline: Curves) -> None:
    """A dot for each seed, the baseline's too, so that the noise shows beside the effect."""
    for row, curves in enumerate(groups):
        gaps = np.subtract(curves.scores, np.mean(baseline.scores))
        axes.plot(gaps, [row] * len(gaps), "o", color=curves.colour, markeredgecolor="0.15", alpha=0.8)
        axes.plot(gaps.mean(), row, "|", color="0.15", markersize=14)
    axes.axvline(0, color=baseline.colour, linewidth=1.5, zorder=1.5)
    names = [f"{_row_name(curves)}  {np.mean(curves.scores) - np.mean(baseline.scores):+.4f}" for curves in groups]
    axes.set_yticks(range(len(groups)), names, fontsize=9)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel("bits per byte less the baseline's mean; a dot is a seed")


def draw_differences(panels: dict[str, Axes], comparison: Comparison) -> None:
    baseline, by_loss, by_score = comparison
    if by_loss:
        _draw_losses(panels[BY_TIME], by_loss, baseline, "train_seconds")
        _draw_losses(panels[BY_STEP], by_loss, baseline, "step")
    if by_score:
        _draw_scores(panels[SCORES], by_score, baseline)

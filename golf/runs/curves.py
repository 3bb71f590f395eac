"""A group's events as points to draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from golf.runs.groups import Group
from golf.runs.metrics import Event

MOST_POINTS = 50  # Of a curve: single steps are too noisy to tell two runs apart.


@dataclass(frozen=True)
class Curves:
    """One group, ready to draw."""

    group: Group
    colour: str
    runs: list[list[Event]]  # In the order of the group's logs.
    tensors: dict[str, int]  # Of its first finished run.

    @property
    def scores(self) -> list[float]:
        return [log.val_bpb for log in self.group.logs if log.finished and log.val_bpb]


def series(events: Sequence[Event], kind: str, x: str, y: str) -> np.ndarray:
    """[2, points], without the points that are missing or not finite."""
    points = np.array([(event.get(x), event.get(y)) for event in events if event["event"] == kind], dtype=float)
    points = points.reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def smoothed(points: np.ndarray) -> np.ndarray:
    if points.shape[1] <= MOST_POINTS:
        return points
    return np.stack([part.mean(axis=1) for part in np.array_split(points, MOST_POINTS, axis=1)], axis=1)


def settled_range(curves: Sequence[np.ndarray], also: Sequence[float] = ()) -> tuple[float, float] | None:
    """Limits for an axis. The first steps' loss is several times the last's, and would flatten all that follows."""
    values = [y for points in curves for x, y in points.T if x >= 0.05 * points[0].max()]
    if len(values) <= 10:
        return None
    low, high = min([*values, *also]), max([*values, *also])
    return (low - 0.05 * (high - low), high + 0.05 * (high - low)) if high > low else None

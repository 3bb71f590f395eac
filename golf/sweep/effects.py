"""Each knob's effect on the score, with the other knobs held still.

Plain means by value would mislead: Optuna pairs a knob's good values with the others' good values, and a grid has
holes where runs failed. So the scores are fitted, by least squares, as a sum of one term for each knob. A choice has
a level for each value, and a range a parabola. On a whole grid that gives the plain means.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from golf.sweep.space import Axis, Choices, Point, Range, Space

CURVE_POINTS = 101


@dataclass(frozen=True)
class Effect:
    knob: str
    size: float | None  # Bits per byte from its best value to its worst. None if the trials cannot tell.
    costs: dict[str, float]  # Of each value, over the best. For a range: its ends as tried, and its best.


def _positions(axis: Range, values: Sequence[str]) -> np.ndarray:
    """From 0 at the range's low end to 1 at its high end, on its own scale."""
    numbers = np.array([axis.low, axis.high, *map(float, values)])
    low, high, *scaled = np.log(numbers) if axis.log else numbers
    return (np.array(scaled) - low) / (high - low)


def _columns(axis: Axis, tried: Sequence[str], values: Sequence[str], degree: int) -> np.ndarray:
    """The knob's term at these values, a column for each coefficient."""
    if isinstance(axis, Choices):
        return np.array([[value == level for level in tried[1:]] for value in values], float)
    powers = np.arange(1, min(degree, len(tried) - 1) + 1)
    return _positions(axis, values)[:, None] ** powers


def _tried(axis: Axis, values: Sequence[str]) -> list[str]:
    if isinstance(axis, Choices):
        return [value for value in axis.values if value in values]
    return sorted(set(values), key=float)


def _along(axis: Range, tried: Sequence[str]) -> list[str]:
    """Values that the range can take, from the least tried to the greatest."""
    spaced = (np.geomspace if axis.log else np.linspace)(float(tried[0]), float(tried[-1]), CURVE_POINTS)
    if axis.step:
        spaced = axis.low + axis.step * np.round((spaced - axis.low) / axis.step)
    return [tried[0], *map(axis.tidy, spaced[1:-1].tolist()), tried[-1]]


def _effect(name: str, axis: Axis, tried: list[str], coefficients: np.ndarray, degree: int) -> Effect:
    if len(tried) < 2:
        return Effect(name, None, {})
    values = tried if isinstance(axis, Choices) else _along(axis, tried)
    term = _columns(axis, tried, values, degree) @ coefficients
    costs = dict(zip(values, (term - term.min()).tolist()))
    if isinstance(axis, Range):
        telling = {values[0], values[term.argmin()], values[term.argmax()], values[-1]}
        costs = {value: cost for value, cost in costs.items() if value in telling}
    return Effect(name, float(np.ptp(term)), costs)


def _fit(space: Space, points: Sequence[Point], scores: Sequence[float], degree: int) -> list[Effect] | None:
    """None if the trials leave some coefficient open."""
    values = {name: [point[name] for point in points] for name in space}
    tried = {name: _tried(axis, values[name]) for name, axis in space.items()}
    blocks = [_columns(axis, tried[name], values[name], degree) for name, axis in space.items()]
    design = np.hstack([*blocks, np.ones((len(points), 1))])
    solution, _, rank, _ = np.linalg.lstsq(design, np.array(scores), rcond=None)
    if rank < design.shape[1]:
        return None
    parts = np.split(solution, np.cumsum([block.shape[1] for block in blocks]))
    return [_effect(name, space[name], tried[name], part, degree) for name, part in zip(space, parts)]


def knob_effects(space: Space, points: Sequence[Point], scores: Sequence[float]) -> list[Effect]:
    """The largest first. With too few trials for parabolas, a range gets a line."""
    effects = points and (_fit(space, points, scores, degree=2) or _fit(space, points, scores, degree=1))
    if not effects:
        return [Effect(name, None, {}) for name in space]
    return sorted(effects, key=lambda effect: math.inf if effect.size is None else -effect.size)

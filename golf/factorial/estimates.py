"""Each part's effect on the score and its error, from whichever runs of a design have a score.

The scores are fitted by least squares as one level for each seed plus one effect for each part that is on. So the luck
that a seed gives all its runs alike is in neither the effects nor their errors.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc, stdtr, stdtrit

from golf.factorial.design import ENOUGH_SPARE, Design

ALPHA = 0.05
LENTH_COLUMNS = 7  # The fewest whose median says anything.
TINY = 1e-9  # Bits per byte, or a share. Anything smaller is rounding.
RESIDUALS, LENTH = "residuals", "lenth"

Scores = Mapping[tuple[str, int], float]  # By row and seed.


@dataclass(frozen=True)
class Estimate:
    part: str
    effect: float | None = None  # Bits per byte, on less off. None if the runs cannot part it from the others'.
    error: float | None = None  # Its standard error. This and the rest are None if the noise is unknown.
    low: float | None = None  # The ends of its own 95% interval.
    high: float | None = None
    p: float | None = None  # Two-sided, for this part alone.
    p_holm: float | None = None  # Allowing for the number of parts.

    @property
    def verdict(self) -> str:
        if self.effect is None:
            return "too few runs to tell"
        if self.p is None or self.p_holm is None:
            return "noise unknown"
        if self.p_holm < ALPHA:
            return "helps" if self.effect < 0 else "hurts"
        if self.p < ALPHA:
            return "may help" if self.effect < 0 else "may hurt"
        return "cannot be told from noise"


@dataclass(frozen=True)
class Noise:
    method: str
    deviation: float  # Of one run, in bits per byte.
    freedom: float


@dataclass(frozen=True)
class Fit:
    coefficients: np.ndarray
    squares: float  # The residuals' sum of squares.
    freedom: int


def _fit(matrix: np.ndarray, scores: np.ndarray) -> Fit:
    coefficients, _, rank, _ = np.linalg.lstsq(matrix, scores, rcond=TINY)
    return Fit(coefficients, float(np.sum((scores - matrix @ coefficients) ** 2)), len(scores) - int(rank))


def _levels(labels: Sequence[object]) -> np.ndarray:
    """A column for each different label, with a 1 where it stands."""
    return np.array([[label == level for level in dict.fromkeys(labels)] for label in labels], float)


def lenth_error(contrasts: np.ndarray) -> float:
    """Lenth's pseudo standard error: from the contrasts' median size, once the clearly real ones are set aside."""
    sizes = np.abs(contrasts)
    rough = 1.5 * np.median(sizes)
    return float(1.5 * np.median(sizes[sizes <= 2.5 * rough]))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment: the chance that any true zero gets a value under some bound is at most that bound."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()


class Layout:
    """What some runs of a design can tell, whatever their scores."""

    def __init__(self, design: Design, runs: Sequence[tuple[str, int]]) -> None:
        self.rows = [row for row, _ in runs]
        self.seeds = _levels([seed for _, seed in runs])
        count = len(design.parts)
        # -0.5 is off and 0.5 is on, so that a coefficient is a whole effect.
        self.columns = np.array([list(map(int, row)) for row in self.rows]) - 0.5  # [runs, parts + spare]
        self.states = self.columns[:, :count]
        self.matrix = np.hstack([self.states, self.seeds])
        self.weights = np.linalg.pinv(self.matrix, rcond=TINY)[:count]  # [parts, runs]: each score's in each effect.
        self.is_estimable = np.diag(self.weights @ self.matrix) > 1 - TINY
        self.spreads = np.linalg.norm(self.weights, axis=1)  # Each effect's error, in deviations of one run.
        self.freedom = len(runs) - int(np.linalg.matrix_rank(self.matrix))

    @property
    def method(self) -> str | None:
        """How the noise is found."""
        signs = np.hstack([2 * self.columns, self.seeds])
        runs = len(signs)
        is_hadamard = np.array_equal(signs.T @ signs, runs * np.eye(runs))  # One seed, and no run is missing.
        if self.freedom < ENOUGH_SPARE and is_hadamard and runs > LENTH_COLUMNS:
            return LENTH
        return RESIDUALS if self.freedom else None

    @property
    def confounding(self) -> float:
        """The largest share of a pair's interaction that is taken for the effect of a part."""
        pairs = [2 * a * b for a, b in itertools.combinations(self.states.T, 2)]
        shares = self.weights[self.is_estimable] @ np.reshape(pairs, (len(pairs), len(self.rows))).T
        return round(float(np.abs(shares).max(initial=0)), 6)


class Analysis:
    def __init__(self, design: Design, scores: Scores) -> None:
        self.parts = list(design.parts)
        self.layout = Layout(design, list(scores))
        self.scores = np.array(list(scores.values()))
        self.fit = _fit(self.layout.matrix, self.scores)
        self.noise = self._noise()

    def _noise(self) -> Noise | None:
        layout = self.layout
        if layout.method == LENTH:
            runs, width = layout.columns.shape
            contrasts = self.scores @ layout.columns * 4 / runs
            noise = Noise(LENTH, lenth_error(contrasts) * math.sqrt(runs) / 2, width / 3)
        elif layout.method == RESIDUALS:
            noise = Noise(RESIDUALS, math.sqrt(self.fit.squares / self.fit.freedom), self.fit.freedom)
        else:
            return None
        return noise if noise.deviation > TINY else None  # Scores that fit exactly have sampled nothing.

    def estimates(self) -> list[Estimate]:
        """In the parts' order."""
        known = np.flatnonzero(self.layout.is_estimable)
        effects = self.fit.coefficients[known]
        figures = [effects]
        if self.noise:
            errors = self.noise.deviation * self.layout.spreads[known]
            margins = stdtrit(self.noise.freedom, 1 - ALPHA / 2) * errors
            p_values = 2 * stdtr(self.noise.freedom, -np.abs(effects) / errors)
            figures += [errors, effects - margins, effects + margins, p_values, np.array(holm(p_values))]
        by_part = dict(zip(known.tolist(), np.transpose(figures).tolist()))
        return [Estimate(part, *by_part.get(index, ())) for index, part in enumerate(self.parts)]

    def lack_of_fit(self) -> float | None:
        """The F test's p-value against "the parts add". It takes spare columns, and rows that several seeds ran."""
        free = _fit(np.hstack([_levels(self.layout.rows), self.layout.seeds]), self.scores)
        extra = self.fit.freedom - free.freedom
        if not (extra and free.freedom and self.noise):
            return None
        unexplained = max(0, self.fit.squares - free.squares) / extra
        return float(fdtrc(extra, free.freedom, unexplained / max(free.squares / free.freedom, TINY**2)))

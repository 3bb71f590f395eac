"""Asks Optuna for the next point.

The study is built anew each time from the trials so far. So there is no database to keep in step with the runs, or
to lock on a cluster's file system, and a search that was killed goes on to draw what it would have drawn.
"""

import math
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from golf.sweep.space import Axis, Choices, Point, Range, Space, locate

# In a small space the favourites have soon been tried. Chance then gets this many draws to find a point that has not.
MODELLED_DRAWS = 5
RANDOM_DRAWS = 2000
FAILED = math.inf  # Optuna learns nothing from a trial that is marked as failed, but it avoids one that scored badly.

Observation = tuple[Point, float | None]  # None while the run is under way.


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, Choices):
        return CategoricalDistribution(axis.values)
    if axis.whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log, step=int(axis.step or 1))
    return FloatDistribution(axis.low, axis.high, log=axis.log, step=axis.step)


def _as_trial(space: Space, point: Point, score: float | None) -> FrozenTrial:
    params = {name: float(value) if isinstance(space[name], Range) else value for name, value in point.items()}
    return optuna.trial.create_trial(
        state=TrialState.RUNNING if score is None else TrialState.COMPLETE,
        value=score,
        params=params,
        distributions={name: _distribution(axis) for name, axis in space.items()},
    )


def _draws(space: Space, study: optuna.Study, count: int) -> Iterator[Point]:
    for _ in range(count):
        drawn = study.ask({name: _distribution(axis) for name, axis in space.items()}).params
        yield {name: axis.tidy(drawn[name]) if isinstance(axis, Range) else drawn[name] for name, axis in space.items()}


def proposals(space: Space, history: Sequence[Observation], seed: int, modelled: bool) -> Iterator[Point]:
    """Candidates for the next trial, the most promising first."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if modelled:
        # With the constant liar, trials that run side by side are not all drawn at one spot.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, constant_liar=True)
        study = optuna.create_study(sampler=sampler)
        located = [(locate(space, point), score) for point, score in history]
        study.add_trials(_as_trial(space, point, score) for point, score in located if point)
        yield from _draws(space, study, MODELLED_DRAWS)
    yield from _draws(space, optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)), RANDOM_DRAWS)

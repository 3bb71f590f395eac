"""Where each trial of a search stands, and whether the winner's lead is more than seed noise."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scipy.special import stdtrit

from golf.sweep.effects import Effect, knob_effects
from golf.sweep.search import Search
from golf.sweep.space import Point, locate
from golf.sweep.trials import Trial

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Standing:
    name: str
    knobs: Point
    first_bpb: float | None  # Of the run by which finalists are chosen.
    scores: list[float]  # At full length on every seed. Empty unless all of those runs passed.
    problem: str

    @property
    def val_bpb(self) -> float | None:
        return statistics.mean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Lead:
    over: str
    gain_bpb: float
    noise_bpb: float | None  # The largest gain that the seeds could explain. None if they cannot tell.

    @property
    def within_noise(self) -> bool | None:
        return None if self.noise_bpb is None else self.gain_bpb <= self.noise_bpb


def _standing(search: Search, trial: Trial, finalist: bool) -> Standing:
    first = search.trials.first_run(trial)
    full = search.trials.full_runs(trial)
    scores = [score for run in full if (score := run.score()) is not None]
    complete = len(scores) == len(full)
    # One that a later trial has pushed out of the finals still counts if it has all its runs.
    expected = [first, *(run for run in full if finalist or run.result())]
    problem = "" if complete else next(filter(None, (run.problem() for run in expected)), "")
    return Standing(trial.name, search.trials.point(trial), first.score(), scores if complete else [], problem)


def _in_order(standings: Iterable[Standing]) -> list[Standing]:
    """Those that can win, by their mean; then the others that passed, by their first run; then the failed."""
    return sorted(standings, key=lambda s: (not s.scores, bool(s.problem), s.val_bpb or s.first_bpb or math.inf))


def ranking(search: Search) -> list[Standing]:
    finalists = search.finalists()
    return _in_order(_standing(search, trial, trial in finalists) for trial in search.trials)


def without_the_leader(standings: Sequence[Standing], problem: str) -> list[Standing]:
    """It goes among the failed, and its scores count towards no knob's effect."""
    leader, *others = standings
    return _in_order([*others, replace(leader, first_bpb=None, scores=[], problem=problem)])


def noise(ours: Sequence[float], theirs: Sequence[float], paired: bool) -> float | None:
    """Half the width of Student's interval for the difference of the means.

    Two evaluations of one model share its luck in training, so there only the spread of their differences counts.
    """
    count = len(ours)
    if count < 2 or len(set(ours)) == len(set(theirs)) == 1:  # Seeds that change nothing have sampled nothing.
        return None
    if paired:
        variance = statistics.variance([a - b for a, b in zip(ours, theirs)])
    else:
        variance = statistics.variance(ours) + statistics.variance(theirs)
    freedom = (count - 1) * (1 if paired else 2)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance / count)


def _lead(winner: Standing, rival: Standing, paired: bool) -> Lead:
    gain = statistics.mean(rival.scores) - statistics.mean(winner.scores)
    return Lead(rival.name, gain, noise(winner.scores, rival.scores, paired))


def leads(search: Search, standings: Sequence[Standing]) -> list[Lead]:
    """The winner's, over the runner-up and over the baseline."""
    winner, *others = standings
    rivals = [rival for rival in others if rival is others[0] or rival.name == search.trials.baseline.name]
    paired = bool(search.spec.search.from_runs)
    return [_lead(winner, rival, paired) for rival in rivals if rival.scores]


def effects(search: Search, standings: Sequence[Standing]) -> list[Effect]:
    """From the first runs, which all trials have on equal terms, or from the means where all have every seed."""
    space = search.trials.space
    located = [(locate(space, each.knobs), each) for each in standings if each.first_bpb is not None]
    inside = [(point, each) for point, each in located if point]
    whole = all(each.scores for _, each in inside)
    scores = [(each.val_bpb if whole else each.first_bpb) or 0 for _, each in inside]
    return knob_effects(space, [point for point, _ in inside], scores)

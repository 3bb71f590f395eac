"""The course of a search: the baseline, one run of each trial, then the finalists on every seed at full length."""

import importlib
import itertools
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace

from golf.errors import UserError
from golf.sweep.budget import Budget
from golf.sweep.grid import spread
from golf.sweep.progress import say
from golf.sweep.runners import Runner, try_lock
from golf.sweep.runs import Run, assignments
from golf.sweep.space import MOST_CORNERS, Point, all_corners, count_corners, locate
from golf.sweep.trials import Trial, Trials

PARALLEL = 4  # Jobs at once. The more there are, the fewer results each draw can learn from.


class Search:
    def __init__(self, trials: Trials, retry_failed: bool) -> None:
        self.trials = trials
        self.spec = trials.spec
        self.retry_failed = retry_failed
        self.budget = Budget(trials)
        self.grid = all_corners(trials.space)
        self.exhausted = False  # Whether it has looked for a new point in vain.
        self.random_trials = 2 * len(trials.space) + 1  # A model of the scores needs something to go on.
        if self.spec.drawn:
            importlib.import_module("optuna")  # If it is missing, that should show before the baseline has trained.
        self._load()

    def runs(self) -> list[Run]:
        """All that the trials so far have had, or may have."""
        return [run for trial in self.trials for run in (self.trials.first_run(trial), *self.trials.later_runs(trial))]

    def untried(self) -> Sized:
        """Points of the grid that the script would take. Those of a large grid are only counted, taken or not."""
        space = self.trials.space
        if count_corners(space) <= MOST_CORNERS:
            return list(filter(self.trials.is_new, all_corners(space)))
        if self.exhausted:
            return []
        tried = [trial for trial in self.trials if locate(space, self.trials.point(trial))]
        return range(min(count_corners(space) - len(tried), sys.maxsize))

    def finalists(self) -> list[Trial]:
        scores = {trial.name: self.trials.first_run(trial).score() for trial in self.trials.chosen}
        passed = [trial for trial in self.trials.chosen if scores[trial.name] is not None]
        passed.sort(key=lambda trial: scores[trial.name] or 0)
        return [self.trials.baseline, *passed[: self.budget.finalists(len(self.trials.chosen))]]

    def preview(self) -> list[Run]:
        """The first runs that do not depend on any result. It writes nothing."""
        self._announce()
        unguided = max(0, self.random_trials - len(self.trials.chosen)) if self.spec.drawn else None
        list(itertools.islice(self._new_trials(), unguided))
        return [self.trials.first_run(trial) for trial in self.trials]

    def complete(self, runner: Runner) -> None:
        with self._alone():
            self._load()  # Another command may have added to them before this one had the lock.
            self._announce()
            if self._run_baseline(runner):
                self._run_trials(runner)
                runner.complete(self._pending(self._final_runs()), self.spec.search.parallel or math.inf)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self.spec.out_dir.mkdir(parents=True, exist_ok=True)
        with (self.spec.out_dir / ".search.lock").open("a") as file:
            if not try_lock(file):
                raise UserError(f"another golf sweep is searching in {self.spec.out_dir}. Wait for it, or stop it.")
            yield

    def _load(self) -> None:
        self.trials.load()
        grid_size = None if self.spec.drawn else len(self.trials.chosen) + len(self.untried())
        limits = [limit for limit in (self.budget.most_trials(), grid_size) if limit is not None]
        self.planned = min(limits, default=None)  # Trials, unless GPU hours run out first.
        self.whole_grid = not (self.spec.drawn or self.spec.search.gpu_hours) and self.planned == grid_size

    def _announce(self) -> None:
        hours = self.spec.search.gpu_hours
        limits = [f"{hours:g} GPU hours"] if hours else []
        if self.planned is not None:
            limits.insert(0, f"{self.budget.runs(self.planned)} runs")
        say(f"searching {', '.join(self.trials.space)} in at most {' and '.join(limits)}")
        finished = sum(run.result() is not None for run in self.runs())
        if finished or self.trials.chosen:
            progress = f"trials chosen: {len(self.trials.chosen)}, runs finished: {finished}"
            say(f"resuming the search in {self.spec.out_dir} ({progress})")

    def _run_baseline(self, runner: Runner) -> bool:
        """First and alone: if it cannot run, as without data, the budget should not go on trials that fail alike."""
        run = self._noted(self.trials.baseline)
        if run.result() is None:
            runner.complete([run])
        return run.result() is not None

    def _run_trials(self, runner: Runner) -> None:
        at_once = self.spec.search.parallel or (PARALLEL if self.spec.drawn or self.spec.search.gpu_hours else math.inf)
        begun = self._pending([self._noted(trial) for trial in self.trials.chosen])
        while True:  # Jobs that were under way may have cost less than was set aside for them.
            count = len(self.trials.chosen)
            runner.complete(itertools.chain(begun, map(self._entered, self._new_trials())), at_once)
            if len(self.trials.chosen) == count:
                return

    def _pending(self, runs: Iterable[Run]) -> Iterator[Run]:
        return (run for run in runs if run.result() is None and (self.retry_failed or not run.crashed()))

    def _entered(self, trial: Trial) -> Run:
        self.trials.save()
        return self._noted(trial)

    def _noted(self, trial: Trial) -> Run:
        note = "screening" if self.spec.search.screen else "first run"
        if trial is not self.trials.baseline:
            total = f" of {self.planned}" if self.planned else ""
            note += f" {self.trials.chosen.index(trial) + 1}{total}, {assignments(trial.knobs)}"
        return replace(self.trials.first_run(trial), note=note)

    def _final_runs(self) -> list[Run]:
        """Seed by seed, so that a search cut short has something to compare."""
        by_seed = zip(*map(self.trials.later_runs, self.finalists()))
        runs = [run for same_seed in by_seed for run in same_seed]
        return [replace(run, note=f"final {number} of {len(runs)}") for number, run in enumerate(runs, 1)]

    def _new_trials(self) -> Iterator[Trial]:
        while self.budget.allows(len(self.trials.chosen) + 1):
            point = next(filter(self.trials.is_new, self._candidates()), None)
            if point is None:
                self.exhausted = True
                return
            yield self.trials.add(point)

    def _candidates(self) -> Iterator[Point]:
        if self.spec.drawn:
            return self._proposals()
        if self.whole_grid:
            return self.grid
        return spread(self.trials.space, [trial.knobs for trial in self.trials.chosen])

    def _proposals(self) -> Iterator[Point]:
        from golf.sweep import sampler  # It loads Optuna, which only ranges need.

        history = []
        for trial in self.trials:
            run = self.trials.first_run(trial)
            failed = run.breaches() or run.crashed()
            history.append((self.trials.point(trial), sampler.FAILED if failed else run.score()))
        count = len(self.trials.chosen)
        seed = zlib.crc32(f"{self.trials.repeats[0].seed} {count}".encode())
        return sampler.proposals(self.trials.space, history, seed, modelled=count >= self.random_trials)

"""How many trials a search can afford. What the finalists will need is set aside from the start."""

import bisect
import math
import statistics

from golf.errors import UserError
from golf.sweep.runs import Run, processes_of, training_seconds
from golf.sweep.trials import Trials

FINALISTS = 2


class Budget:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.limits = trials.spec.search
        if self.limits.runs and self.runs(1) > self.limits.runs:
            raise UserError(
                f"search.runs is {self.limits.runs}, but the baseline and one trial take {self.runs(1)} runs over "
                "all seeds. Raise it, give fewer seeds, or count trials with search.trials in its place."
            )

    def finalists(self, count: int) -> int:
        """Of so many trials. A grid that is not screened runs every point on every seed, unless told otherwise."""
        usual = FINALISTS if self.trials.spec.drawn or self.limits.screen else count
        return min(count, self.limits.finalists or usual)

    def final_runs(self, count: int) -> int:
        return (1 + self.finalists(count)) * len(self.trials.later_runs(self.trials.baseline))

    def runs(self, count: int) -> int:
        """In the whole of a search with so many trials."""
        return 1 + count + self.final_runs(count)

    def _within_counts(self, count: int) -> bool:
        return count <= (self.limits.trials or math.inf) and self.runs(count) <= (self.limits.runs or math.inf)

    def most_trials(self) -> int | None:
        """None if only GPU hours limit them."""
        if not self.limits.runs:
            return self.limits.trials
        return bisect.bisect(range(1, self.limits.runs), False, key=lambda count: not self._within_counts(count))

    def _full_hours(self, run: Run) -> float:
        """At full length only the training takes longer."""
        result = run.result() or {}
        trained = training_seconds(result) * processes_of(result) / 3600
        return run.gpu_hours() + trained * (1 / (self.limits.screen or 1) - 1)

    def gpu_hours(self, count: int) -> float:
        """Predicted for a search with so many trials, from first runs alone: the finals must not reopen it."""
        firsts = [self.trials.first_run(trial) for trial in self.trials]
        finished = [run for run in firsts if run.result()]
        if not finished:
            return 0
        ended = [run for run in firsts if run.result() or run.crashed()]
        spent = sum(run.gpu_hours() for run in ended)
        to_come = (1 + count - len(ended)) * statistics.mean(run.gpu_hours() for run in finished)
        return spent + to_come + self.final_runs(count) * statistics.mean(map(self._full_hours, finished))

    def allows(self, count: int) -> bool:
        hours = self.limits.gpu_hours
        return self._within_counts(count) and not (hours and self.gpu_hours(count) > hours)

"""How a search ends: its ranking, each knob's effect, the winner, and what to be wary of."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict

from golf.console import format_table, print_json
from golf.places import golf_command
from golf.referee.verdict import FAILS, STANDS, Options, Verdict, judge
from golf.sweep import ranking
from golf.sweep.effects import Effect
from golf.sweep.progress import say
from golf.sweep.ranking import Lead, Standing
from golf.sweep.report import outcome_of, shown
from golf.sweep.runs import Json, Run, assignments
from golf.sweep.search import Search
from golf.sweep.space import VARIANT, canonical, corners


class Conclusion:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.trials = search.trials
        self.runs = [run for run in search.runs() if run.result() or run.output().text]
        self.gpu_hours = sum(run.gpu_hours() for run in self.runs)
        self.standings = ranking.ranking(search)
        self.disqualified: list[str] = []
        self.verdicts = self._referee_the_leaders()
        self.effects = ranking.effects(search, self.standings)
        self.winner = next((trial for trial in self.trials if self._wins(trial.name)), None)
        self.leads = ranking.leads(search, self.standings) if self.winner else []
        self.warnings = [*self._on_coverage(), *self._on_the_referee(), *self._on_the_winner()]

    def _referee_the_leaders(self) -> list[Verdict]:
        """Strike out each whose score is false. Returns the verdicts on the runs of the first that is left."""
        while self.standings[0].scores:
            leader = next(trial for trial in self.trials if trial.name == self.standings[0].name)
            verdicts = []
            for run in self.trials.full_runs(leader):
                verdicts.append(_judge(run))
                if verdicts[-1].outcome == FAILS:
                    break
            else:
                return verdicts
            self.disqualified.append(leader.name)
            problem = f"{run.run_id} fails the referee: {verdicts[-1].reason}"
            self.standings = ranking.without_the_leader(self.standings, problem)
        return []

    def _on_the_referee(self) -> Iterator[str]:
        if self.disqualified:
            yield f"{', '.join(self.disqualified)} led with a false score. Others from this script may be false too."

    def _referee_line(self) -> str:
        if doubt := next((verdict for verdict in self.verdicts if verdict.outcome != STANDS), None):
            return f"  The referee could not judge {doubt.folder}: {doubt.reason}"
        return "  The referee finds that its score stands."

    def _wins(self, name: str) -> bool:
        return self.standings[0].name == name and bool(self.standings[0].scores)

    def _on_coverage(self) -> Iterator[str]:
        if self.trials.first_run(self.trials.baseline).result() is None:
            yield "the baseline did not finish, so no trial was started. The same command tries it again."
            return
        if crashed := sum(run.crashed() for run in self.runs):
            yield f"{crashed} of the runs crashed. If the settings were not the cause, add --retry-failed."
        if stopped := sum(run.result() is None and not run.crashed() for run in self.runs):
            yield f"{stopped} of the runs did not finish. The same command goes on with them."
        if not self.search.spec.drawn:
            yield from self._on_the_grid()
        elif not self.trials.chosen and not self.search.budget.allows(1):
            yield f"one trial needs a budget of about {self.search.budget.gpu_hours(1):.3g} GPU hours. Raise it."
        elif self.search.budget.allows(len(self.trials.chosen) + 1):
            yield "the search ended early: it found no untried point that the script takes. A range may need a step."

    def _on_the_grid(self) -> Iterator[str]:
        if untried := self.search.untried():
            yield f"the budget left {len(untried)} of the grid's points untried."
        if refusals := list(filter(None, map(self.trials.refusal, corners(self.trials.space)))):
            yield f"the script refuses {len(refusals)} of the grid's points, as in: {refusals[0]}"

    def _on_the_winner(self) -> Iterator[str]:
        if not self.winner and self.disqualified:
            yield "there is no winner: all that passed their limits and gates fail the referee."
        elif not self.winner:
            yield "there is no winner: nothing passed its limits and gates on every seed at full length."
        elif not self.leads:
            yield f"only {self.winner.name} passed on every seed, so nothing tells its lead from seed noise."
        elif any(lead.noise_bpb is None for lead in self.leads):
            more = "runs in search.from_runs" if self.search.spec.search.from_runs else "seeds"
            cause = "every seed scored the same" if len(self.trials.repeats) > 1 else f"it takes two or more {more}"
            yield f"seed noise is unknown, since {cause}. The lead of {self.winner.name} may be chance."
        for lead in self.leads:
            if lead.within_noise:
                yield f"the winner is within seed noise of {lead.over}. More seeds may tell them apart."

    def _winning_settings(self) -> dict[str, str]:
        """What to add to the spec's shared settings."""
        knobs = dict(self.winner.knobs if self.winner else {})
        variants = {variant.name: variant.settings for variant in self.search.spec.variants}
        own = variants.get(knobs.pop(VARIANT, ""), {})
        baseline = variants[self.trials.baseline.name]
        return {name: value for name, value in own.items() if baseline.get(name) != value} | knobs

    def as_json(self) -> Json:
        winner = self.winner and {
            "name": self.winner.name,
            "settings": self._winning_settings(),
            "runs": [str(run.folder) for run in self.trials.full_runs(self.winner)],
            "referee": [verdict.as_json() for verdict in self.verdicts],
            "leads": [asdict(lead) | {"within_noise": lead.within_noise} for lead in self.leads],
        }
        return {
            "passed": bool(winner),
            "winner": winner,
            "ranking": [asdict(each) | {"val_bpb": each.val_bpb, "std": each.std} for each in self.standings],
            "effects": [asdict(effect) for effect in self.effects],
            "warnings": self.warnings,
            "gpu_hours": self.gpu_hours,
            "runs": [outcome_of(run) for run in self.runs],
        }

    def _standing_row(self, rank: int, each: Standing) -> list[object]:
        knobs = [shlex.quote(canonical(each.knobs[name])) if name in each.knobs else None for name in self.trials.space]
        scores = [shown(score, ".5f") for score in (each.first_bpb, each.val_bpb, each.std)]
        return [None if each.problem else rank, each.name, *knobs, *scores, each.problem]

    def _winner_lines(self) -> Iterator[str]:
        if not self.winner:
            return
        yield f"Winner: {self.winner.name}, with {assignments(self._winning_settings()) or 'the settings unchanged'}"
        yield from map(_lead_line, self.leads)
        yield self._referee_line()
        folders = [run.folder for run in self.trials.full_runs(self.winner)]
        yield f"  Its runs: {shlex.join(map(str, folders))}"
        baseline = self.trials.full_runs(self.trials.baseline)[0]
        if self.winner is not self.trials.baseline and baseline.result():
            yield f"  To see where it gains: {golf_command('diff', baseline.folder, folders[0])}"

    def as_text(self) -> str:
        first = "screened" if self.search.spec.search.screen else "first run"
        header = ["rank", "trial", *self.trials.space, first, "val_bpb", "std", ""]
        parts = [
            format_table(header, (self._standing_row(rank, each) for rank, each in enumerate(self.standings, 1))),
            format_table(["knob", "effect", "bits per byte over its best value"], map(_effect_row, self.effects)),
            "\n".join(self._winner_lines()),
            "\n".join(self._closing_lines()),
        ]
        return "\n\n".join(filter(None, parts))

    def _closing_lines(self) -> Iterator[str]:
        machines = [(run.result() or {}).get("environment", {}) for run in self.runs]
        on_gpus = any(machine.get("device_type") == "cuda" for machine in machines)
        yield f"Runs: {len(self.runs)}. {'GPU' if on_gpus else 'Process'} hours: {self.gpu_hours:.3g}."
        yield from (f"warning: {warning}" for warning in self.warnings)


def _judge(run: Run) -> Verdict:
    if sys.stderr.isatty():
        say(f"{run.run_id} goes before the referee")
    return judge(run.folder, Options())


def _lead_line(lead: Lead) -> str:
    noise = "is unknown" if lead.noise_bpb is None else f"could explain up to {lead.noise_bpb:.5f}"
    return f"  It leads {lead.over} by {lead.gain_bpb:.5f} bits per byte. Seed noise {noise}."


def _effect_row(effect: Effect) -> list[object]:
    costs = [f"{shlex.quote(value)}: {f'{cost:+.5f}' if cost else 'best'}" for value, cost in effect.costs.items()]
    return [effect.knob, shown(effect.size, ".5f"), "   ".join(costs) or "too few trials passed to tell"]


def report_search(search: Search, as_json: bool) -> bool:
    """Returns whether there is a winner."""
    conclusion = Conclusion(search)
    if as_json:
        print_json(conclusion.as_json())
    else:
        print(conclusion.as_text())
    return conclusion.winner is not None

"""An entry's folder: all the runs in it, and which of them, at which of their scores, its claim is about."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from golf.runs import claims as claimed
from golf.runs import rules
from golf.runs.reader import read_runs
from golf.runs.run import RunLog, conflicting_settings, differing_settings, repeated_seeds
from golf.runs.scores import Score, is_repeat

LOG_SUFFIXES = (".log", ".txt", ".out")
NAME_OF_A_LOG = re.compile(r"log|train|eval|run|seed|out", re.IGNORECASE)
MOST_RUNS_TO_COMBINE = 10
SEED_SPREAD = 0.005  # Bits per byte. Seeds of one setting lie closer than this.
Runs = list[RunLog]


@dataclass(frozen=True)
class Match:
    key: str  # Where submission.json makes the claim.
    claim: float
    runs: Runs  # Each at the score that was meant. Their mean is the claim.


@dataclass(frozen=True)
class Entry:
    folder: Path
    claims: dict[str, Any]  # submission.json
    logs: Runs  # The entry's own runs, which the limits apply to.
    others: Runs  # Comparisons, earlier tries and unfinished runs.
    match: Match | None

    @property
    def non_record(self) -> bool:
        tracks = f"{self.claims.get('track')} {self.folder.resolve().parent.name}"
        return bool(re.search("non.?record|unlimited", tracks, re.IGNORECASE))

    @property
    def scores(self) -> list[float]:
        return [log.val_bpb for log in self.logs if log.val_bpb]

    def worst(self, figure: str) -> tuple[Any, RunLog] | None:
        stated = [(getattr(log, figure), log) for log in self.logs if getattr(log, figure) is not None]
        return max(stated, key=lambda pair: pair[0], default=None)


def mean_score(runs: Sequence[RunLog]) -> float:
    return statistics.mean(run.val_bpb or 0 for run in runs)


def log_files(folder: Path) -> list[Path]:
    """At any depth, the nearest first."""
    found = [path for path in folder.rglob("*") if path.suffix.lower() in LOG_SUFFIXES and path.is_file()]
    shown = [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return sorted(shown, key=lambda path: (len(path.parts), path))


def _without_copies(runs: Runs) -> Runs:
    """`train.log` is often one seed's log again, or the console's view of it."""
    kept: dict[str, RunLog] = {}
    for run in sorted(runs, key=lambda run: "seed" not in run.path.name):
        kept.setdefault(repr((run.config.get("seed"), run.steps, run.train_seconds, run.scores, run.bytes_total)), run)
    return [run for run in runs if any(run is first for first in kept.values())]


def _only_repeats(page: RunLog, run: RunLog) -> bool:
    """Whether it gives the run's scores again, with no time, size or seed of its own."""
    known = all(any(is_repeat(score, old) for old in run.scores) for score in page.scores)
    timed = any(score.seconds for score in page.scores)
    other_seed = len({page.seed, run.seed} - {None}) > 1
    return known and not (timed or other_seed) and page.bytes_total in (None, run.bytes_total)


def _has_header(run: RunLog) -> bool:
    return run.seed is not None or run.val_tokens is not None


def _looks_like_a_log(run: RunLog) -> bool:
    return run.path.suffix != ".txt" or bool(NAME_OF_A_LOG.search(run.path.stem))


def _without_notes(runs: Runs) -> Runs:
    """Where no file shows any training, only its name and its header tell a log from a page that quotes one."""
    logs = [run for run in runs if _has_header(run) or run.bytes_total or _looks_like_a_log(run)] or runs
    kept: Runs = []
    for run in sorted(logs, key=lambda run: not _looks_like_a_log(run)):
        if not any(_only_repeats(run, earlier) for earlier in kept):
            kept.append(run)
    return kept


def _evaluated_by(run: RunLog, evaluation: RunLog) -> RunLog:
    if _only_repeats(evaluation, run):
        return replace(run, val_tokens=evaluation.val_tokens or run.val_tokens)
    size, tokens = run.bytes_total or evaluation.bytes_total, evaluation.val_tokens or run.val_tokens
    run = replace(run, scores=run.scores + evaluation.scores, bytes_total=size, val_tokens=tokens)
    return run.at(evaluation.score) if evaluation.score else run


def _with_evaluations(runs: Runs) -> Runs:
    """A log that only evaluates belongs to the run that trained its seed. A page of notes is no run at all."""
    trained = [run for run in runs if run.curve or run.launches]
    if not trained:
        return _without_notes(runs)
    alone = []
    for run in (run for run in runs if not (run.curve or run.launches)):
        has_header = _has_header(run)
        owners = [at for at, owner in enumerate(trained) if run.seed is None or owner.seed in (run.seed, None)]
        unscored = [at for at in owners if not trained[at].finished and trained[at].bytes_total]
        if len(owners := unscored or owners) == 1 and (has_header or run.path.suffix != ".txt"):
            trained[owners[0]] = _evaluated_by(trained[owners[0]], run)
        elif has_header:
            alone.append(run)
    return trained + _without_notes(alone)


def _valid(run: RunLog) -> list[Score]:
    return [score for score in run.scores if score.valid] if run.result or not run.launches else []


def _readings(runs: Runs) -> Iterator[Runs]:
    """Each way to take the same evaluation from every run: the last, one by its label, or one by its place."""
    yield [run.at(_valid(run)[-1]) for run in runs]
    for label in dict.fromkeys(label for run in runs for score in reversed(_valid(run)) for label in score.labels):
        choices = [[score for score in _valid(run) if label in score.labels] or _valid(run) for run in runs]
        yield [run.at(scores[-1]) for run, scores in zip(runs, choices)]
    for back in range(2, 1 + min(len(_valid(run)) for run in runs)):
        yield [run.at(_valid(run)[-back]) for run in runs]
    yield [run.at(min(_valid(run), key=lambda score: score.bpb)) for run in runs]


def _groups(runs: Runs, key: Callable[[RunLog], Hashable]) -> list[Runs]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _is_one_experiment(runs: Sequence[RunLog]) -> bool:
    return not (repeated_seeds(runs) or conflicting_settings(runs))


def _selections(runs: Runs, seeds: Sequence[int]) -> Iterator[Runs]:
    """The sets of runs that an author may have averaged, likeliest first."""
    listed = [run for run in runs if run.seed in seeds]
    families = _groups(runs, lambda run: repr(run.settings)) + _groups(runs, lambda run: run.path.parent)
    families += _groups(runs, lambda run: "".join(filter(str.isalpha, run.path.name)))
    families = [family for family in (listed, runs, *families) if len(family) > 1]
    yield from sorted(families, key=lambda family: (not _is_one_experiment(family), -len(family)))
    yield from _combinations(runs, range(len(runs) - 1, rules.SEEDS - 1, -1))
    yield from ([run] for run in runs)
    yield from _combinations(runs, [2])


def _combinations(runs: Runs, sizes: Sequence[int]) -> Iterator[Runs]:
    for size in sizes if len(runs) <= MOST_RUNS_TO_COMBINE else ():
        yield from map(list, filter(_is_one_experiment, combinations(runs, size)))


def _as_listed(runs: Runs, scores: dict[int, float]) -> Runs:
    """For each seed that the claims list with a score, a run of that seed at that score."""
    found: dict[int, RunLog] = {}
    for seed, claim in scores.items():
        options = [run.at(score) for run in runs if run.seed in (seed, None) for score in reversed(_valid(run))]
        nearest = min(options, key=lambda run: abs(mean_score([run]) - claim), default=None)
        if nearest and claimed.rounds_to(claim, mean_score([nearest])):
            found[seed] = nearest
    return list({(run.path, run.part): run for run in found.values()}.values())


def _candidates(runs: Runs, claims: dict[str, Any]) -> Iterator[Runs]:
    seeds, listed = list(claimed.seeds(claims)), _as_listed(runs, claimed.seed_scores(claims))
    if listed and len(listed) == len(seeds):
        yield listed
    for selection in _selections(runs, seeds):
        yield from _readings(selection)


def _match(runs: Runs, claims: dict[str, Any]) -> Match | None:
    for key, claim in claimed.scores(claims).items():
        for candidate in _candidates(runs, claims):
            if claimed.rounds_to(claim, mean_score(candidate)):
                return Match(key, claim, candidate)
    return None


def _like(run: RunLog, model: RunLog) -> RunLog:
    """The run at the evaluation that counts for `model`."""
    labels = set(model.score.labels if model.score else ())
    return run.at([_valid(run)[-1], *(score for score in _valid(run) if labels & set(score.labels))][-1])


def _with_other_seeds(chosen: Runs, runs: Runs, seeds: Sequence[int]) -> Runs:
    """A claim of one seed's score does not shed the other seeds of its experiment."""
    model, chosen = chosen[0], list(chosen)
    for run in sorted((_like(run, model) for run in runs), key=lambda run: len(differing_settings([model, run]))):
        taken = any((run.path, run.part) == (old.path, old.part) for old in chosen) or repeated_seeds([*chosen, run])
        close = abs(mean_score([run]) - mean_score([model])) < SEED_SPREAD and not conflicting_settings([model, run])
        if not taken and (close or not differing_settings([model, run])) and (not seeds or run.seed in (*seeds, None)):
            chosen.append(run)
    return chosen


def _nearest(runs: Runs, claims: dict[str, Any]) -> Runs:
    """With no match, the experiment that the claim is most likely about."""
    seeds = list(claimed.seeds(claims))
    experiments = [_with_other_seeds([run], runs, seeds) for run in next(_readings(runs))]
    readings = [reading for experiment in experiments for reading in _readings(experiment)]
    claim = next(iter(claimed.scores(claims).values()), None)
    if claim is None:
        return max(readings, key=len)
    enough = min(rules.SEEDS, max(map(len, readings)))
    whole = [reading for reading in readings if len(reading) >= enough]
    return min(whole, key=lambda reading: abs(mean_score(reading) - claim))


def _at_claimed_export(runs: Runs, claims: dict[str, Any]) -> Runs:
    """Of a script that tries several codecs and gives each one's total, the claimed one is what was submitted."""
    size = claimed.size(claims)
    labels = [label for run in runs for label, total in run.sizes.items() if size and total == size[1]]
    scored = {score.bytes_total for run in runs for score in run.scores} | {run.bytes_total for run in runs}
    if not (size and labels) or size[1] in scored:  # An export with a score of its own cannot borrow another's.
        return runs
    return [replace(run, bytes_total=run.sizes.get(labels[0], run.bytes_total)) for run in runs]


def read_entry(folder: Path, claims: dict[str, Any]) -> Entry:
    runs = _with_evaluations(_without_copies([run for path in log_files(folder) for run in read_runs(path)]))
    scored = [run for run in runs if _valid(run)]
    if not scored:
        return Entry(folder, claims, [], runs, None)
    match = _match(scored, claims)
    logs = match.runs if match else _nearest(scored, claims)
    if len(logs) < rules.SEEDS:
        logs = _with_other_seeds(logs, scored, list(claimed.seeds(claims)))
    logs = sorted(_at_claimed_export(logs, claims), key=lambda run: (run.path, run.part))
    others = [run for run in runs if (run.path, run.part) not in {(log.path, log.part) for log in logs}]
    return Entry(folder, claims, logs, others, match)

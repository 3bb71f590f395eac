"""The figures in submission.json and the README, against the logs. Only a score can be a fault here."""

import re
import statistics
from pathlib import Path

from golf.console import FAULT, OK, UNCHECKED, WARNING
from golf.files import read_text
from golf.runs import claims
from golf.runs.claims import number, rounds_to
from golf.runs.entry import Entry, log_files, mean_score
from golf.runs.lines import read_lines
from golf.runs.run import RunLog
from golf.runs.scores import is_unread
from golf.submit.checks.outcomes import Outcomes

# In bits per byte. A claim may be this much better than its logs and still be a slip: it is less than seed noise.
SLIP = 0.00025
SEED_NOISE = 0.001  # The same, for a mean that includes a seed whose log is missing.
MODESTY = 0.002  # A claim that is worse than its logs by more than this is about some other run.


def _unread_mention(entry: Entry, claim: float) -> str | None:
    """A file that gives the claim in a line that the reader could make nothing of."""
    for path in dict.fromkeys(log.path for log in (*entry.logs, *entry.others)) or log_files(entry.folder):
        lines = filter(is_unread, read_lines(read_text(path, "replace")))
        figures = [figure for line in lines for figure in line.figures]
        if any(figure.decimals >= 4 and round(figure.value, 4) == round(claim, 4) for figure in figures):
            return path.name
    return None


def _file_with_unread_claim(entry: Entry) -> str | None:
    stated = list(claims.scores(entry.claims).values())[:1]
    listed = list(claims.seed_scores(entry.claims).values())
    if stated and listed and rounds_to(stated[0], statistics.mean(listed)):  # A log gives a seed's score, not the mean.
        stated += listed
    return next(filter(None, (_unread_mention(entry, claim) for claim in stated)), None)


def check_any_score(entry: Entry) -> Outcomes:
    """For a folder in which no run has a score of the exported model."""
    if name := _file_with_unread_claim(entry):
        yield UNCHECKED, f"{name} has the claimed score in a form that cannot be read"
        return
    stated = claims.scores(entry.claims).values()
    excused = entry.non_record and any(_is_of_the_float_model([log], claim) for log in entry.others for claim in stated)
    yield WARNING if excused else FAULT, "no log ends in a score of the exported model"


def _lacks_a_listed_seed(entry: Entry, claim: float) -> bool:
    listed = claims.seed_scores(entry.claims)
    return len(listed) > len(entry.logs) and rounds_to(claim, statistics.mean(listed.values()))


def _is_of_the_float_model(logs: list[RunLog], claim: float) -> bool:
    stepped = [[event["val_bpb"] for event in log.curve if "val_bpb" in event] for log in logs]
    averaged = [[score.bpb for score in log.scores if not score.exported] for log in logs]
    return any(all(runs) and rounds_to(claim, sum(run[-1] for run in runs) / len(runs)) for runs in (stepped, averaged))


def _unmatched(entry: Entry, key: str, claim: float) -> Outcomes:
    mean = mean_score(entry.logs)
    slip = SEED_NOISE if _lacks_a_listed_seed(entry, claim) else SLIP
    text = f"{key} is {claim}, but the logs' mean is {mean:.8f}"
    if mean - slip <= claim <= mean + MODESTY:
        yield WARNING, text
    elif _is_of_the_float_model(entry.logs, claim):
        yield WARNING if entry.non_record else FAULT, f"{text}: the claim is the score before the export"
    elif name := _file_with_unread_claim(entry):
        yield UNCHECKED, f"{key} is {claim}, and {name} has a claimed score in a form that cannot be read"
    else:
        yield FAULT, text


def _matched(entry: Entry, key: str, claim: float, count: int) -> Outcomes:
    if not rounds_to(claim, mean := mean_score(entry.logs)):
        whose = "one seed's score" if count == 1 else f"the mean of {count} seeds"
        yield WARNING, f"{key}, {claim}, is {whose}; the mean of all {len(entry.logs)} is {mean:.5f}"
    if key == "val_loss":
        yield WARNING, "it has no val_bpb, and gives its bits per byte as val_loss"
    if early := [log.score for log in entry.logs if log.score and log.score != log.scores[-1]]:
        yield WARNING, f"the claim is of `{early[0].labels[0]}`, which is not the last score in the logs"


def _claimed_score(entry: Entry) -> Outcomes:
    stated = claims.scores(entry.claims)
    if entry.match:
        yield from _matched(entry, entry.match.key, entry.match.claim, len(entry.match.runs))
    elif stated and "val_loss" not in stated:
        yield from _unmatched(entry, *next(iter(stated.items())))
    else:
        yield FAULT, "it has no val_bpb"
    for key, mean in claims.means(entry.claims).items():
        if key not in stated and not rounds_to(mean, mean_score(entry.logs)):
            yield from _unmatched(entry, key, mean)


def _claimed_loss(entry: Entry) -> Outcomes:
    losses = [log.val_loss for log in entry.logs if log.val_loss]
    for key in ("val_loss", "mean_val_loss") if losses and not (entry.match and entry.match.key == "val_loss") else ():
        claimed, mean = entry.claims.get(key), statistics.mean(losses)
        if claimed is not None and not any(rounds_to(claimed, loss) for loss in (mean, *losses)):
            yield WARNING, f"{key} is {claimed}, but the logs' mean is {mean:.8f}"


def _claimed_deviation(entry: Entry) -> Outcomes:
    scores = entry.scores
    claimed = entry.claims.get("val_bpb_std", entry.claims.get("std_val_bpb"))
    if claimed is not None and len(scores) > 1:
        sample, population = statistics.stdev(scores), statistics.pstdev(scores)
        if not (rounds_to(claimed, sample) or rounds_to(claimed, population)):
            yield WARNING, f"the deviation is given as {claimed}, but the logs' is {sample:.8f}"


def _claimed_sizes(entry: Entry) -> Outcomes:
    for key in ("bytes_total", "bytes_code"):
        worst = entry.worst(key)
        if worst and entry.claims.get(key) is not None and number(entry.claims[key]) != worst[0]:
            yield WARNING, f"{key} is {entry.claims[key]}, but the logs' largest is {worst[0]}"


def _seed_score(entry: Entry, log: RunLog, claim: float) -> Outcomes:
    runs = [run for run in (*entry.logs, *entry.others) if run.seed == log.seed]
    if not rounds_to(claim, score := mean_score([log])):
        logged = any(rounds_to(claim, other.bpb) for run in runs for other in run.scores)
        harmless = logged or claim >= score - SLIP or _unread_mention(entry, claim)
        yield WARNING if harmless else FAULT, f"seed {log.seed} has val_bpb {claim}, but its log says {score}"


def _claimed_seeds(entry: Entry) -> Outcomes:
    logs, scores = {log.seed: log for log in entry.logs}, claims.seed_scores(entry.claims)
    for seed, figures in claims.seeds(entry.claims).items():
        if not (log := logs.get(seed)):
            yield UNCHECKED if None in logs else WARNING, f"it lists seed {seed}, which is not among the entry's logs"
            continue
        if seed in scores:
            yield from _seed_score(entry, log, scores[seed])
        logged = {"val_loss": log.val_loss, "steps": log.steps}
        for key, true in (logged | dict.fromkeys(("artifact_bytes", "bytes_total"), log.bytes_total)).items():
            if true is not None and figures.get(key) is not None and not rounds_to(figures[key], true):
                yield WARNING, f"seed {seed} has {key} {figures[key]}, but its log says {true}"


def check_submission(entry: Entry) -> Outcomes:
    parts = (_claimed_score, _claimed_loss, _claimed_deviation, _claimed_sizes, _claimed_seeds)
    outcomes = [outcome for part in parts for outcome in part(entry)]
    if entry.match and not outcomes:
        yield OK, f"its figures are those of the logs ({entry.match.key} {entry.match.claim})"
    yield from outcomes
    if missing := [key for key in ("author", "github_id", "name", "date") if not entry.claims.get(key)]:
        yield WARNING, f"it has no {', '.join(missing)}"


def check_readme_figures(entry: Entry, readme: Path) -> Outcomes:
    mean = mean_score(entry.logs)
    if any(rounds_to(figure, mean) for figure in re.findall(r"\d+\.\d{3,}", read_text(readme, "replace"))):
        yield OK, "it gives the logs' mean score"
    else:
        yield WARNING, f"it does not give the logs' mean score, {mean:.5f}"

"""The score that a record is tested against, and the test."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from golf.errors import UserError
from golf.runs import rules
from golf.runs.compare import Scores, finished_groups, group_scores, judge, published_scores
from golf.runs.groups import Group
from golf.runs.run import RunLog, differing_settings

TOP = Scores(f"the leaderboard's top entry, {rules.TOP_NAME}", 3, rules.TOP_BPB, rules.TOP_STD, None, rules.VAL_BYTES)


def _own_baseline(args: argparse.Namespace, logs: Sequence[RunLog]) -> Group:
    groups = finished_groups(args.baseline)
    if len(groups) > 1:
        names = ", ".join(group.name for group in groups)
        raise UserError(f"--baseline names runs of {len(groups)} settings ({names}). Name one setting's runs.")
    if {log.path.resolve() for log in logs} & {log.path.resolve() for log in groups[0].logs}:
        raise UserError("--baseline names a run that is being recorded. Name the runs that it is to beat.")
    return groups[0]


def _changes(before: RunLog, after: RunLog) -> dict[str, list[Any]]:
    """Two scripts share few knobs, so only those that both logs give."""
    pairs = {
        name: [before.settings.get(name), after.settings.get(name)] for name in differing_settings([before, after])
    }
    return {name: pair for name, pair in pairs.items() if None not in pair}


def comparison(logs: Sequence[RunLog], args: argparse.Namespace) -> dict[str, Any] | None:
    """Against what the options name. Otherwise against the top entry, if the runs were scored on its text."""
    ours, baseline, changes = group_scores(Group("", list(logs))), published_scores(args), {}
    if args.baseline:
        group = _own_baseline(args, logs)
        baseline, changes = group_scores(group), _changes(group.logs[0], logs[0])
    if baseline is None and not rules.same_text(logs[0].data["val_bytes"]):
        return None
    baseline = baseline or TOP
    test = judge(ours, baseline)
    if test.gain_bpb is None:
        raise UserError(f"the runs and {baseline.name} are {test.verdict}. Name a baseline on the same text.")
    seeds = None if baseline.std == 0 and not args.baseline else baseline.count
    figures = {"name": baseline.name, "val_bpb": baseline.mean, "val_bpb_std": baseline.std, "seeds": seeds}
    return figures | {"changes": changes} | asdict(test)

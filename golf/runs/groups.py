"""Runs that differ only in their seed, under a name short enough for a table or a legend."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from golf.runs.claims import submission_file
from golf.runs.run import RunLog


@dataclass(frozen=True)
class Group:
    name: str
    logs: list[RunLog]


def _name(logs: Sequence[RunLog]) -> str:
    """The file names' shared start, less the seed. Entries all call their logs `train...`: they go by folder."""
    stems = [re.sub(r"[-_.]?seed_?\d+", "", log.path.stem) for log in logs]
    shared = "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*stems))).rstrip("-_.")
    folder = logs[0].path.resolve().parent
    if entry := next(filter(submission_file, (folder, *([] if logs[0].launches else [folder.parent]))), None):
        return entry.name
    return folder.name if shared in ("", "train") else shared


def group_logs(logs: Sequence[RunLog]) -> list[Group]:
    """In order of first appearance, each name used once."""
    by_settings: dict[str, list[RunLog]] = {}
    for log in logs:
        by_settings.setdefault(repr(sorted(log.settings.items())), []).append(log)
    groups = list(by_settings.values())
    names = [_name(group) for group in groups]
    names = [f"{g[0].path.resolve().parent.name}/{n}" if names.count(n) > 1 else n for n, g in zip(names, groups)]
    names = [f"{name}#{names[: i + 1].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)]
    return [Group(name, group) for name, group in zip(names, groups)]

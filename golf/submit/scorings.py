"""Which score of each run to record. A run that was scored again keeps its earlier scores, each as a run's folder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from golf.errors import UserError
from golf.runs.logs import find_logs
from golf.runs.run import RunLog, differing_settings
from golf.submit import admission


def scorings(log: RunLog) -> list[RunLog]:
    """Latest first. Each counts all of the run's attempts, so that none is hidden."""
    folders = [folder for folder in log.folder.glob("scores/*") if folder.name.isdecimal()]
    found = [log]
    for folder in sorted(folders, key=lambda folder: -int(folder.name)):
        with suppress(UserError):  # A kill may have cut the copying short. Then the latest is still that score.
            found += [replace(earlier, attempts=log.attempts) for earlier in find_logs([folder])]
    return found


def _entries(logs: Sequence[RunLog], any_time: bool) -> Iterator[list[RunLog]]:
    """Each set of scores, one for each run, that can be recorded together."""
    first, *others = ([score for score in scorings(log) if admission.admits(score, any_time)] for log in logs)
    for lead in first:
        alike = [[score for score in other if not differing_settings([lead, score])] for other in others]
        if all(alike):
            with suppress(UserError):
                yield admission.admitted([lead, *(scores[0] for scores in alike)], any_time)


def best_entry(logs: Sequence[RunLog], any_time: bool) -> list[RunLog]:
    """The latest scores that make a record, or else a non-record. It never looks at how good they are."""
    entries = list(_entries(logs, any_time))
    records = [entry for entry in entries if not any(admission.non_record_reasons(entry))]
    return next(iter(records or entries), None) or admission.admitted(logs, any_time)

"""What the checks share."""

from collections.abc import Iterator, Sequence

from golf.console import UNCHECKED
from golf.runs.entry import Entry
from golf.runs.run import RunLog

Outcomes = Iterator[tuple[str, str]]


def names(entry: Entry, logs: Sequence[RunLog]) -> str:
    return "the logs" if len(logs) == len(entry.logs) else ", ".join(log.name for log in logs)


def unstated(entry: Entry, figure: str, words: str) -> Outcomes:
    if silent := [log for log in entry.logs if getattr(log, figure) is None]:
        yield UNCHECKED, f"{words} is not in {names(entry, silent)}"

"""A run's events, from metrics.jsonl while it is still being written, or from the log where there is no such file."""

import json
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.runs.logs import RunLog

Event = dict[str, Any]


def _event(line: bytes) -> Event | None:
    """None for the stump that a kill leaves, which the resumed run then writes past."""
    try:
        event = json.loads(line)
    except ValueError:
        return None
    whole = isinstance(event, dict) and isinstance(event.get("event"), str) and isinstance(event.get("step"), int)
    return event if whole else None


def read_from(path: Path, offset: int) -> tuple[list[Event], int]:
    """The events in the whole lines after `offset`, and where to go on from."""
    if not path.exists():
        return [], offset
    with path.open("rb") as file:
        file.seek(offset)
        whole, line_end, _ = file.read().rpartition(b"\n")
    return [event for event in map(_event, whole.splitlines()) if event], offset + len(whole) + len(line_end)


def surviving(events: list[Event]) -> list[Event]:
    """A resumed run does again the steps since its checkpoint. The later account of each wins."""
    latest = {(event["event"], event["step"], event.get("name")): event for event in events}
    return sorted(latest.values(), key=lambda event: event["step"])


def run_events(log: RunLog) -> list[Event]:
    return surviving(read_from(log.folder / "metrics.jsonl", 0)[0] or log.curve)


def tensor_bytes(log: RunLog) -> dict[str, int]:
    """What each tensor takes in model.bin; empty until the run is finished."""
    path = log.folder / "result.json"
    if not path.is_file():
        return {}
    try:
        return {tensor["name"]: tensor["bytes"] for tensor in json.loads(path.read_bytes()).get("tensors", [])}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Move it away to plot the rest.") from None

"""Where a finished run's data and tokenizer may be now."""

from collections.abc import Sequence
from pathlib import Path

from golf.data.layout import hash_file
from golf.runs.diff.losses import Result


def recorded_places(run: Path, result: Result, knob: str) -> list[Path]:
    """A run's paths are relative to where it was started, which is most likely a folder above it."""
    recorded = Path(str(result.config.get(knob, "")))
    return [recorded, *(root / recorded for root in run.resolve().parents)]


def tokenizer_copy(run: Path, result: Result, data: Path, given: Sequence[Path]) -> Path | None:
    """The first file with the hash of the run's: among those given, beside the data, or where the run had it."""
    wanted = result.data
    beside = [data / wanted.tokenizer, data.absolute().parent.parent / "tokenizers" / wanted.tokenizer]
    places = [*given, *beside, *recorded_places(run, result, "tokenizer_path")]
    return next((path for path in places if path.is_file() and hash_file(path) == wanted.tokenizer_sha256), None)

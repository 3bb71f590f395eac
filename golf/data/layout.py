"""A data set's folder: its shards, the manifest that binds them to a tokenizer, and the small files beside it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text, write_whole

HEADER_BYTES = 1024  # Of each shard.
KINDS = ("val", "val_bytes", "train")
MANIFEST = "manifest.json"
INCOMPLETE = "INCOMPLETE"  # The trainer refuses a folder that holds this file.
DATASET_FORMAT = "golf-dataset"
VERSION = 1
TOLERANCE = 0.001  # How far two counts of a split's bytes may differ. The trainer allows the same.
Json = dict[str, Any]


def shard_name(kind: str, index: int) -> str:
    return f"fineweb_{kind}_{index:06d}.bin"


def find_shards(folder: Path, *kinds: str) -> list[Path]:
    """Shards of these kinds, or of all. A plain glob for `val` would take the sidecars too."""
    pattern = re.compile(rf"fineweb_({'|'.join(kinds or KINDS)})_(?!bytes_).*\.bin")
    return sorted(path for path in folder.glob("fineweb_*.bin") if pattern.fullmatch(path.name))


def hash_file(path: Path, algorithm: str = "sha256", prefix: bytes = b"") -> str:
    digest = hashlib.new(algorithm, prefix)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_json(path: Path, format: str, content: Json) -> None:
    write_whole(path, json.dumps({"format": format, "version": VERSION, **content}, indent=2).encode() + b"\n")


def read_json(path: Path, format: str) -> Json:
    """What `write_json` wrote. Empty if there is no such file, or if it is some other program's."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it, or delete it and start again.") from None
    if not isinstance(content, dict) or content.get("format") != format:
        return {}
    if content.get("version") != VERSION:
        raise UserError(f"{path} has version {content.get('version')!r}; this golf reads {VERSION}. Update golf.")
    return content


def read_state(path: Path, format: str) -> Json:
    """Like `read_json`, for a file that only saves work: damage means doing the work again."""
    try:
        return read_json(path, format)
    except UserError:
        return {}

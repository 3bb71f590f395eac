"""Reading text as editors and shells save it, and writing a file so that nobody finds half of it."""

import json
import os
from pathlib import Path

from golf.errors import UserError


def decode_text(raw: bytes, path: Path, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, less any byte-order mark, with every kind of line end as a line feed."""
    try:
        text = raw.decode(json.detect_encoding(raw), errors)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: not valid {error.encoding}. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, errors: str = "strict") -> str:
    return decode_text(path.read_bytes(), path, errors)


def write_whole(path: Path, content: bytes) -> None:
    """After a crash or a full disk, the file is either the old one or the new one."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a plain file. Name a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        with partial.open("r+b") as written:
            os.fsync(written)  # Or the new name could reach the disk before the content.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

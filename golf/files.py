"""Writing a file so that a reader, or a full disk, never finds half of it."""

import os
from pathlib import Path

from golf.errors import UserError


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a plain file. Name a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Find the user's files, open them through any compression, and tell their formats."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from golf.errors import UserError

FORMATS = ("json", "parquet", "text")
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh91AY": bz2.open}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Input(NamedTuple):
    path: Path
    format: str


@contextmanager
def open_binary(path: Path) -> Iterator[Any]:
    """The file's content. Compression is told from the first bytes, since browsers and people rename files."""
    with path.open("rb") as file:
        head = file.read(8)
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), open)
    try:
        with opener(path, "rb") as stream:
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise UserError(f"{path}: damaged or cut short ({error}). Copy or download it again.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Text with line feeds only. Invalid bytes arrive as surrogates, so that the reader can name their line."""
    with open_binary(path) as stream:
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        try:
            yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeError as error:
            raise UserError(f"{path}: not valid {encoding} ({error}). Save the file as UTF-8.") from None


def _format_of(path: Path) -> str:
    with open_binary(path) as stream:
        head = stream.read(4096)
    suffix = Path(re.sub(r"\.(gz|xz|bz2)$", "", path.name.lower())).suffix
    if kind := _UNREADABLE.get(head[:4]):
        raise UserError(f"{path} is {kind}. Unpack it first.")
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return "parquet"
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Convert it to JSON Lines or Parquet, or pass --format text.")
    if _JSON_START.match(head.decode(json.detect_encoding(head), "ignore")):
        raise UserError(f"{path}, line 1: looks like JSON but is not named so. Pass --format json or --format text.")
    return "text"


def _refuse(error: OSError) -> None:
    raise error


def _files_in(folder: Path, skip: Path) -> list[Path]:
    """In an order that is the same on every machine, without hidden files."""
    found = []
    for root, folders, names in os.walk(folder, onerror=_refuse):
        folders[:] = [name for name in folders if not name.startswith(".") and Path(root, name).resolve() != skip]
        found += [Path(root, name) for name in names if not name.startswith(".")]
    if not found:
        raise UserError(f"{folder} holds no files. Name a folder of text, JSON Lines or Parquet files.")
    return sorted(found)


def _expand(path: Path, format: str | None, skip: Path) -> list[Input]:
    files = _files_in(path, skip) if path.is_dir() else [path]
    for file in files:
        if not file.exists():
            raise UserError(f"{file} does not exist. Check the path.")
        if not file.is_file():
            raise UserError(f"{file} is not a regular file, and a build reads its input twice. Save it to a file.")
    inputs = [Input(file, format or _format_of(file)) for file in files]
    kinds = {entry.format == "text": entry.path for entry in inputs}
    if len(kinds) > 1:
        raise UserError(
            f"{path} mixes records ({kinds[False].name}) with plain text ({kinds[True].name}). "
            "Name the files that you mean, or pass --format text to read all as text."
        )
    return inputs


def find_inputs(paths: Sequence[Path], format: str | None, out: Path) -> list[Input]:
    """Every file that these paths name. The output folder may lie inside an input folder, and is passed over."""
    if any(path.resolve() == out.resolve() for path in paths):
        raise UserError(f"{out} is both an input and the output. Choose another --out.")
    return [entry for path in paths for entry in _expand(path, format, out.resolve())]

"""Documents, as UTF-8 bytes, from JSON, Parquet and plain text files.

Byte-order marks, UTF-16, UTF-32, CRLF, blank lines between records and a missing final newline change nothing, but
UTF-16 with no mark must open with a Latin letter. A JSON or Parquet string is kept exactly. No record is skipped
in silence: what is broken or ambiguous stops the build.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from golf.data.build.inputs import Input, open_binary, open_text
from golf.data.build.jsonstream import BadInput, JsonRecords
from golf.errors import UserError, require

MAX_DOCUMENT_BYTES = 4_000_000  # SentencePiece can need 50 bytes of memory for each byte of a document.
USUAL_FIELDS = ("content", "contents", "body", "document", "raw_content", "article", "story", "code")
_LABEL = re.compile("(^|_)(id|url)$", re.IGNORECASE)  # Never taken for the text unless asked for.
_TOO_LONG = f"the document is over the limit of {MAX_DOCUMENT_BYTES:,} bytes. Split it (a text file: with --separator)."
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


def _utf8(text: object) -> bytes:
    if not isinstance(text, str):
        found = "null" if text is None else f"of type {type(text).__name__}"
        raise BadInput(f"the text is {found}, not a string. Mend or remove this record.")
    try:
        document = text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        raise BadInput(f"not valid Unicode after {before!r}. Save the file as UTF-8.") from None
    if len(document) > MAX_DOCUMENT_BYTES:
        raise BadInput(_TOO_LONG)
    return document


def _named(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    return [name for name in names if name.strip().casefold() in wanted]


def _choose_field(is_string: Mapping[str, bool], asked: str | None) -> str:
    """The field that was asked for; else `text`, another usual name, or the only string, in any letter case."""
    if asked is not None:
        found = [asked] if asked in is_string else _named(is_string, [asked.strip().casefold()])
    else:
        strings = [name for name, string in is_string.items() if string and not _LABEL.search(name)]
        found = _named(is_string, ["text"]) or _named(strings, USUAL_FIELDS) or strings
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInput(f"the text could be in any of {found}. Choose with --text-field.")
    missing = "no field holds the text" if asked is None else f'there is no field "{asked}"'
    raise BadInput(f"{missing}; the fields are {list(is_string)}. Give each record its text, or see --text-field.")


def _parts(stream: TextIO, separator: str | None) -> Iterator[str]:
    """The text between separators. A part that outgrows the limit comes early, for the caller to refuse."""
    rest = ""
    while len(rest) <= 2 * MAX_DOCUMENT_BYTES and (block := stream.read(1 << 20)):
        *parts, rest = (rest + block).split(separator) if separator else [rest + block]
        yield from parts
    yield rest


def _plain_document(part: str) -> bytes:
    if "\0" in part:
        raise BadInput("this is a binary file, not text. Leave it out.")
    if len(part) > 2 * MAX_DOCUMENT_BYTES:
        raise BadInput(_TOO_LONG)
    end = part.find("\n", len(part.rstrip()))
    return _utf8(_LEADING_BLANK_LINES.sub("", part if end < 0 else part[:end], count=1))


@dataclass(frozen=True)
class Reader:
    text_field: str | None = None
    separator: str | None = None  # Between the documents of a plain text file.

    def read(self, inputs: Iterable[Input]) -> Iterator[bytes]:
        readers = {"json": self._json, "parquet": self._parquet, "text": self._plain}
        for entry in inputs:
            yield from readers[entry.format](entry.path)

    def _json(self, path: Path) -> Iterator[bytes]:
        with open_text(path) as stream:
            records = JsonRecords(stream, 8 * MAX_DOCUMENT_BYTES)  # Escapes take up to six characters a byte.
            try:
                yield from map(_utf8, self._texts(records))
            except BadInput as error:
                raise UserError(f"{path}, line {records.line}: {error}") from None

    def _texts(self, records: Iterable[Any]) -> Iterator[object]:
        """A file's records must agree on the field, so that one without its text cannot pass off its title as that."""
        field, names = "", None
        for record in records:
            if isinstance(record, dict) and record.keys() != names:
                found = _choose_field({name: isinstance(value, str) for name, value in record.items()}, self.text_field)
                if names and not _named([found], [field.strip().casefold()]):
                    raise BadInput(f'the text seems to be in "{found}", but earlier in "{field}". Use one field.')
                field, names = found, record.keys()
            yield record[field] if isinstance(record, dict) else record

    def _parquet(self, path: Path) -> Iterator[bytes]:
        arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        row = 1
        with open_binary(path) as stream:
            try:
                file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                columns = {column.name: "string" in str(column.type) for column in file.schema_arrow}
                for batch in file.iter_batches(256, columns=[_choose_field(columns, self.text_field)]):
                    for text in batch.column(0).to_pylist():
                        yield _utf8(text.decode(errors="surrogateescape") if isinstance(text, bytes) else text)
                        row += 1
            except BadInput as error:
                raise UserError(f"{path}, row {row}: {error}") from None
            except (arrow.ArrowException, UnicodeError) as error:
                raise UserError(f"{path}: not a readable Parquet file ({error}). Copy or write it again.") from None

    def _plain(self, path: Path) -> Iterator[bytes]:
        line = 1
        with open_text(path) as stream:
            for part in _parts(stream, self.separator):
                try:
                    document = _plain_document(part)
                except BadInput as error:
                    fault = re.search("[\0\ud800-\udfff]", part)
                    line += part.count("\n", 0, fault.start() if fault else 0)
                    raise UserError(f"{path}, line {line}: {error}") from None
                if document.strip():
                    yield document
                line += part.count("\n") + (self.separator or "").count("\n")

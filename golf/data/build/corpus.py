"""A build's inputs, seen as a validation and a training split."""

import argparse
import hashlib
from collections.abc import Iterator
from itertools import islice

from golf.data.build.documents import Reader
from golf.data.build.inputs import Input, find_inputs
from golf.data.layout import hash_file
from golf.errors import UserError

HASHED_INPUT_BYTES = 1 << 26  # A larger input is recognised by its size and time, to spare reading it.


def _identity(entry: Input) -> str:
    stat = entry.path.stat()
    return hash_file(entry.path) if stat.st_size <= HASHED_INPUT_BYTES else f"{stat.st_size} {stat.st_mtime_ns}"


class Corpus:
    """Documents are numbered through validation first, then training."""

    def __init__(self, args: argparse.Namespace) -> None:
        separator = args.separator and args.separator.replace("\\n", "\n").replace("\\t", "\t")
        self.reader = Reader(args.text_field, separator)
        self.train_inputs = find_inputs(args.inputs, args.format, args.out)
        self.val_inputs = find_inputs(args.val, args.format, args.out) if args.val else self.train_inputs
        self.val_docs: int | None = args.val_docs

    def val(self) -> Iterator[bytes]:
        return islice(self.reader.read(self.val_inputs), self.val_docs)

    def train(self, skip: int = 0) -> Iterator[bytes]:
        return islice(self.reader.read(self.train_inputs), (self.val_docs or 0) + skip, None)

    def check(self) -> None:
        """Meet the commonest faults before anything is written."""
        count = sum(1 for _ in self.val())
        if next(self.train(), None) is None and count and self.val_docs:
            hint = " A text file is one document unless --separator cuts it." * (self.train_inputs[0].format == "text")
            raise UserError(f"--val-docs {self.val_docs} leaves none of the {count} documents to train on.{hint}")
        for inputs in (self.val_inputs, self.train_inputs):
            if next(self.reader.read(inputs), None) is None:
                raise UserError(f"{inputs[0].path} holds no documents.")

    def digest(self) -> str:
        identities = {entry: [entry.format, _identity(entry)] for entry in {*self.val_inputs, *self.train_inputs}}
        both = [[identities[entry] for entry in inputs] for inputs in (self.val_inputs, self.train_inputs)]
        return hashlib.sha256(repr(both).encode()).hexdigest()

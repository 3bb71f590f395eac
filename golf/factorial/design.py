"""A two-level design: which parts are on in each row, and design.json, which keeps that beside the runs.

The rows are those of a Hadamard matrix, less its constant column. So each part is on in half of them, and any two
parts meet equally often in each of their four states. The columns that no part takes are spare.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator
from scipy.linalg import hadamard

from golf.errors import UserError
from golf.files import read_text, write_whole

POWERS_OF_TWO = (2, 4, 8, 16, 32, 64)
PALEY_SIZES = (12, 20, 24, 44, 48)  # Each is one more than a prime.
ENOUGH_SPARE = 3  # With fewer degrees of freedom, Student's 95% interval is over four errors to each side.
BASELINE, PREFIX = "baseline", "with_"
FILE_NAME = "design.json"

Parts = dict[str, dict[str, str]]  # Each part's settings, by its name.
Row = Annotated[str, Field(pattern="^[01]+$")]  # A digit for each part, 1 if it is on, and then the spare columns'.


class Design(BaseModel, extra="forbid", frozen=True):
    format_version: Literal[1] = 1
    parts: Parts = Field(min_length=1)
    rows: list[Row] = Field(min_length=2)  # The first has every part off.

    @model_validator(mode="after")
    def _has_a_column_for_each_part(self) -> "Design":
        if len(set(map(len, self.rows))) > 1 or len(self.rows[0]) < len(self.parts):
            raise ValueError("rows of the wrong length")
        return self

    def name(self, row: str) -> str:
        """It follows from the parts that are on, so a larger design finds the runs that it shares with a smaller."""
        digits = row[: len(self.parts)]
        return PREFIX + digits if "1" in digits else BASELINE

    def parts_on(self, row: str) -> list[str]:
        return [part for part, digit in zip(self.parts, row) if digit == "1"]

    def settings(self, parts: Sequence[str]) -> dict[str, str]:
        return {name: value for part in parts for name, value in self.parts[part].items()}

    def save(self, folder: Path) -> None:
        write_whole(folder / FILE_NAME, self.model_dump_json(indent=1).encode() + b"\n")


def stored_design(folder: Path) -> Design | None:
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        return Design.model_validate_json(read_text(path))
    except ValidationError as error:
        if any(slip["loc"] == ("format_version",) for slip in error.errors()):
            raise UserError(f"{path} has a later format. Update golf to read it.") from None
        raise UserError(f"{path} is damaged. Delete it, and the sweep's command writes it again.") from None


def _paley(size: int) -> np.ndarray:
    """Plackett and Burman's cyclic designs. A pair's interaction is spread thinly over the other columns."""
    prime = size - 1
    first = np.isin(np.arange(prime), np.arange(prime) ** 2 % prime)
    return np.array([np.zeros(prime, bool), *(np.roll(first, shift) for shift in range(prime))])


def _sylvester(size: int, parts: int) -> np.ndarray:
    """The regular fractions. Column j is the product of the single columns that the bits of j name.

    The single ones go first, so that no row repeats. Products of an odd number follow: a pair's interaction is an even
    one, so while those last it falls on no part. One further part is best put on the product of all.
    """
    columns = sorted(range(1, size), key=lambda j: (j.bit_count() % 2 == 0, j.bit_count()))
    singles = int(math.log2(size))
    if parts == singles + 1:
        columns.remove(size - 1)
        columns.insert(singles, size - 1)
    return hadamard(size)[:, columns] < 0


def _rows(size: int, parts: int) -> list[str]:
    matrix = _paley(size) if size in PALEY_SIZES else _sylvester(size, parts)
    return ["".join(map(str, row)) for row in matrix.astype(int)]


def _distinct(rows: Sequence[str], parts: int) -> list[str]:
    """The same settings on the same seed are no second sample."""
    first: dict[str, str] = {}
    for row in rows:
        first.setdefault(row[:parts], row)
    return list(first.values())


def sizes_for(parts: int) -> Iterator[int]:
    for size in sorted(POWERS_OF_TWO + PALEY_SIZES):
        if size > parts and len(_distinct(_rows(size, parts), parts)) == size:
            yield size


def make_design(parts: Parts, size: int | None = None, mirror: bool = False) -> Design:
    """By default the smallest with enough spare columns. The seeds have no say, so that more can be added later."""
    count = len(parts)
    sizes = list(sizes_for(count))
    if not sizes:
        raise UserError(f"[parts] has {count} parts, and a design holds {max(POWERS_OF_TWO) - 1} at most. Join some.")
    size = size or next((size for size in sizes if size - 1 - count >= ENOUGH_SPARE), sizes[-1])
    if size not in sizes:
        raise UserError(f"design.rows is {size}. For {count} part(s) it takes: {', '.join(map(str, sizes))}.")
    rows = _rows(size, count)
    if mirror:
        rows += [row.translate(str.maketrans("01", "10")) for row in rows]
    return Design(parts=parts, rows=_distinct(rows, count))

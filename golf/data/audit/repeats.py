"""Find text that the validation set holds more than once. An evaluation that adapts scores a copy from memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from golf.data.audit.leaks import BLOCK, CHUNK, Leak, LeakFinder

NEAREST_COPY = 2 * BLOCK  # Tokens. Anything closer is a pattern, such as a ruler of dashes.
LONGEST_BOILERPLATE, LARGEST_BOILERPLATE = 4096, 0.1  # One passage, in tokens and as a share of validation.
TOLERATED_SHARE = 0.01  # Of validation, in copies. A crawl holds a few documents twice.


class Repeats(NamedTuple):
    """Each leak has the position of its earlier copy."""

    faults: list[Leak]
    harmless: list[Leak]
    share: float  # Of validation, in both.


def _pieces(val: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    for start in range(0, len(val) - BLOCK + 1, CHUNK):
        yield 0, start, val[start : start + CHUNK + BLOCK - 1]


class RepeatFinder(LeakFinder):
    """Searches validation for itself, where a block counts only if it was seen before its own place."""

    def found(self) -> np.ndarray:
        return self.seen_at[self.hash_of_block, 1] <= self.starts - NEAREST_COPY


def find_repeats(val: np.ndarray, bos_id: int, threads: int) -> Repeats:
    finder = RepeatFinder(val, bos_id)
    finder.scan(_pieces(val), threads)
    found = list(finder.leaks())
    longest_boilerplate = min(LONGEST_BOILERPLATE, LARGEST_BOILERPLATE * len(val))
    documents = [leak for leak in found if leak.is_document and finder.has_markers]
    copies = {*documents, *(leak for leak in found if leak.end - leak.start > longest_boilerplate)}
    share = sum(leak.end - leak.start for leak in found) / len(val)
    is_much = sum(leak.end - leak.start for leak in copies) >= TOLERATED_SHARE * len(val)
    return Repeats(
        sorted(copies) if is_much else [], [leak for leak in found if not (is_much and leak in copies)], share
    )

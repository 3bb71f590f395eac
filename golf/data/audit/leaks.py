"""Find validation text inside the training shards, wherever it starts.

Validation is cut into blocks, and every position of the training stream is looked up among their hashes. So memory
depends on the validation set alone, and neither side needs document markers.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from golf.data.workers import in_order

BLOCK = 32  # Tokens; a power of two.
DOCUMENT_SHARE = 0.8  # A document has leaked when training holds this share of its blocks.
# Shared passages of this many tokens are listed. With no markers, a short document can only be found as a passage.
PASSAGE_WITH_MARKERS, PASSAGE_WITHOUT = 512, 160
# With no markers, a passage counts as a document if it is longer than web pages' menus and legal notices (up to 400
# tokens), and unlike them is in training only this often.
DOCUMENT_TOKENS, DOCUMENT_COPIES = 512, 2
CHUNK = 1 << 16  # Tokens hashed at a time, few enough to stay in the processor's cache.
_FILTER_BITS = 26
_MULTIPLIER = 0x9E3779B97F4A7C15


class Leak(NamedTuple):
    """Validation text that training holds too."""

    start: int  # Validation tokens.
    end: int
    shard: int  # Which training shard, and where in it, the first matching block was seen.
    position: int
    is_document: bool


def window_hashes(tokens: np.ndarray) -> np.ndarray:
    """A 64-bit hash of the BLOCK tokens from each position on, by doubling the span five times."""
    hashes = tokens.astype(np.uint64)
    span = 1
    while span < BLOCK:
        doubled = hashes[:-span] * np.uint64(pow(_MULTIPLIER, span, 1 << 64))
        doubled += hashes[span:]
        hashes, span = doubled, 2 * span
    hashes *= np.uint64(_MULTIPLIER)  # Or the last token would reach only the low bits.
    return hashes


def _slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _block_starts(start: int, end: int) -> np.ndarray:
    """Blocks that cover a document. The last one overlaps its neighbour rather than cross the end."""
    return np.minimum(np.arange(start, end, BLOCK), end - BLOCK)


def _runs(flags: np.ndarray) -> np.ndarray:
    """[start, end) of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


class LeakFinder:
    def __init__(self, val: np.ndarray, bos_id: int) -> None:
        bounds = [-1, *np.flatnonzero(val == bos_id).tolist(), len(val)]
        self.has_markers = len(bounds) > 2
        self.documents = [(before + 1, end) for before, end in pairwise(bounds) if end - before > BLOCK]
        blocks = [_block_starts(*document) for document in self.documents]
        self.first_block = np.cumsum([0, *map(len, blocks)])
        self.starts = np.concatenate([np.zeros(0, np.int64), *blocks])
        self.hashes, self.hash_of_block = np.unique(self._hash_blocks(val), return_inverse=True)
        self.maybe = np.zeros(1 << _FILTER_BITS, bool)  # Spares nearly every position a binary search.
        self.maybe[_slots(self.hashes)] = True
        self.seen_at = np.full((len(self.hashes), 2), -1)
        self.copies = np.zeros(len(self.hashes), np.int64)

    def _hash_blocks(self, val: np.ndarray) -> np.ndarray:
        hashes = np.empty(len(self.starts), np.uint64)
        for at in range(0, len(val), CHUNK):
            low, high = np.searchsorted(self.starts, [at, at + CHUNK])
            hashes[low:high] = window_hashes(val[at : at + CHUNK + BLOCK - 1])[self.starts[low:high] - at]
        return hashes

    def _match(self, piece: tuple[int, int, np.ndarray]) -> tuple[np.ndarray, int, np.ndarray]:
        shard, offset, tokens = piece
        hashes = window_hashes(tokens)
        positions = np.flatnonzero(self.maybe.take(_slots(hashes)))
        nearest = np.searchsorted(self.hashes, hashes[positions]).clip(max=len(self.hashes) - 1)
        hit = self.hashes[nearest] == hashes[positions]
        return nearest[hit], shard, np.maximum(offset + positions[hit], 0)

    def scan(self, pieces: Iterable[tuple[int, int, np.ndarray]], threads: int) -> None:
        """Look through (shard, offset, tokens) pieces, which must overlap by a block."""
        with ThreadPoolExecutor(threads) as pool:
            for found, shard, positions in in_order(lambda piece: pool.submit(self._match, piece), pieces, 4 * threads):
                np.add.at(self.copies, found, 1)
                new = np.flatnonzero(self.seen_at[found, 0] < 0)
                blocks, firsts = np.unique(found[new], return_index=True)
                self.seen_at[blocks, 0], self.seen_at[blocks, 1] = shard, positions[new[firsts]]

    def found(self) -> np.ndarray:
        """For each validation block, whether training holds it."""
        return self.seen_at[self.hash_of_block, 0] >= 0

    def leaks(self, min_passage: int | None = None) -> Iterator[Leak]:
        found = self.found()
        needed = (min_passage or (PASSAGE_WITH_MARKERS if self.has_markers else PASSAGE_WITHOUT)) / BLOCK
        for (start, end), low, high in zip(self.documents, self.first_block, self.first_block[1:]):
            if found[low:high].mean() >= DOCUMENT_SHARE:
                yield self._leak(start, end, low + found[low:high].argmax(), is_document=True)
                continue
            for first, last in low + _runs(found[low:high]):
                # Distinct blocks only: a long ruler of dashes is no leak.
                if last - first >= needed and len(set(self.hash_of_block[first:last])) >= needed:
                    yield self._passage(first, last)

    def _passage(self, first: int, last: int) -> Leak:
        is_long = (last - first) * BLOCK >= DOCUMENT_TOKENS
        is_rare = self.copies[self.hash_of_block[first:last]].min() <= DOCUMENT_COPIES
        is_document = bool(is_long and is_rare and not self.has_markers)
        return self._leak(self.starts[first], self.starts[last - 1] + BLOCK, first, is_document)

    def _leak(self, start: int, end: int, block: int, is_document: bool) -> Leak:
        shard, position = self.seen_at[self.hash_of_block[block]].tolist()
        return Leak(int(start), int(end), shard, position, is_document)

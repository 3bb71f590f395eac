"""The difference of two scores, split into parts that sum to it, each with a paired interval over documents."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from golf.runs.diff import kinds
from golf.runs.diff.losses import ScoredRun
from golf.runs.diff.text import Text

CONFIDENCE = 0.95
POSITION_LIMITS = (8, 32, 128, 512, 2048, 8192)  # In tokens: the last of each part but the final one.
LENGTH_LIMITS = (128, 256, 512, 1024, 2048, 4096, 8192)
CHUNK_TARGETS = 1 << 20  # At a time, since an index for every target at once would take gigabytes.

Classify = Callable[[int, int, np.ndarray], np.ndarray]  # From a range of targets and their documents, to their parts.


class Side(NamedTuple):
    run: ScoredRun
    text: Text


class Tally(NamedTuple):
    """One run's sums, [documents, parts]."""

    nats: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Part:
    name: str
    targets: list[int]  # Of each run, like the next.
    nats_per_target: list[float]
    difference_bpb: float  # What these targets add to the second score, less what they add to the first.
    interval: list[float] | None  # None where only one document has such targets.


def tally(sides: Sequence[Side], parts: int, classify: Classify) -> list[Tally]:
    """For runs with the same targets."""
    edges = sides[0].text.edges
    targets = np.zeros((len(edges) - 1) * parts, np.int64)
    nats = np.zeros((len(sides), len(targets)))
    for first in range(0, edges[-1], CHUNK_TARGETS):
        end = min(first + CHUNK_TARGETS, edges[-1])
        documents = np.repeat(np.arange(len(edges) - 1), np.diff(edges.clip(first, end)))
        cells = documents * parts + classify(first, end, documents)
        targets += np.bincount(cells, minlength=len(targets))
        for sums, side in zip(nats, sides):
            sums += np.bincount(cells, side.run.nats[first:end], len(targets))
    return [Tally(sums.reshape(-1, parts), targets.reshape(-1, parts)) for sums in nats]


def by_document(side: Side) -> Tally:
    """With the whole document as its one part."""
    return tally([side], 1, lambda first, end, documents: np.zeros_like(documents))[0]


def _residuals(side: Side, nats: np.ndarray) -> np.ndarray:
    """Each document's pull on the score. That is a ratio of sums, so a document adds to its divisor as well."""
    sizes = side.text.document_bytes
    return side.run.bpb_per_nat * (nats - nats.sum() * sizes / sizes.sum())


def _margin(residuals: np.ndarray) -> float:
    """Half the interval's width, taking the documents as a sample of such text."""
    count = len(residuals)
    standard_error = math.sqrt(count * residuals.var(ddof=1))
    return float(student.ppf((1 + CONFIDENCE) / 2, count - 1)) * standard_error


def _part(name: str, sides: Sequence[Side], columns: Sequence[Tally]) -> Part:
    """`columns` holds each run's sums for this part alone, [documents]."""
    first, second = (side.run.bpb_per_nat * column.nats.sum() for side, column in zip(sides, columns))
    difference = float(second - first)
    interval = None
    if np.count_nonzero(columns[0].targets) > 1:
        margin = _margin(_residuals(sides[1], columns[1].nats) - _residuals(sides[0], columns[0].nats))
        interval = [difference - margin, difference + margin]
    targets = [int(column.targets.sum()) for column in columns]
    means = [float(column.nats.sum()) / count for column, count in zip(columns, targets)]
    return Part(name, targets, means, difference, interval)


def _parts(names: Sequence[str], sides: Sequence[Side], tallies: Sequence[Tally]) -> list[Part]:
    return [
        _part(name, sides, [Tally(sums.nats[:, index], sums.targets[:, index]) for sums in tallies])
        for index, name in enumerate(names)
        if tallies[0].targets[:, index].any()
    ]


def _split(names: Sequence[str], sides: Sequence[Side], classify: Classify) -> list[Part]:
    return _parts(names, sides, tally(sides, len(names), classify))


def _range_names(limits: Sequence[int]) -> list[str]:
    return [*(f"{low + 1} to {high}" for low, high in pairwise([0, *limits])), f"over {limits[-1]}"]


def by_position(sides: Sequence[Side]) -> list[Part]:
    """For runs with the same targets. A document's first target has position 1."""
    edges = sides[0].text.edges

    def classify(first: int, end: int, documents: np.ndarray) -> np.ndarray:
        return np.searchsorted(POSITION_LIMITS, np.arange(first, end) - edges[documents] + 1)

    return _split(_range_names(POSITION_LIMITS), sides, classify)


def by_kind(sides: Sequence[Side]) -> list[Part]:
    """For runs with the same targets."""
    kinds_of = kinds.TokenKinds(sides[0].text)
    return _split(kinds.NAMES, sides, lambda first, end, _: kinds_of(first, end))


def by_length(sides: Sequence[Side], documents: Sequence[Tally]) -> list[Part]:
    """Lengths are in the first run's tokens, so that a document is in the same part for both."""
    names = _range_names(LENGTH_LIMITS)
    in_part = np.searchsorted(LENGTH_LIMITS, documents[0].targets) == np.arange(len(names))
    return _parts(names, sides, [Tally(sums.nats * in_part, sums.targets * in_part) for sums in documents])


def whole(sides: Sequence[Side], documents: Sequence[Tally]) -> Part:
    return _parts(["all"], sides, documents)[0]

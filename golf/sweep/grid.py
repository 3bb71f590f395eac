"""Which points of a grid to try, when the budget does not reach them all.

In the grid's own order the first knob would change last, so a short search would never vary it.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from golf.sweep.space import Choices, Point, Space, canonical, corners, random_corners

BALANCED_DRAWS = 50

Setting = tuple[str, str]


def _settings(point: Point) -> list[Setting]:
    return sorted((name, canonical(value)) for name, value in point.items())


def _pairs(point: Point) -> Iterator[tuple[Setting, Setting]]:
    return itertools.combinations(_settings(point), 2)


def _least_used(name: str, values: Sequence[str], uses: Counter[Setting]) -> Choices:
    counts = {value: uses[name, canonical(value)] for value in values}
    fewest = min(counts.values())
    return Choices(tuple(value for value in values if counts[value] == fewest))


def spread(space: Space, tried: Sequence[Point]) -> Iterator[Point]:
    """Candidates for the next trial, the least like those so far first. The same trials give the same candidates."""
    uses = Counter(setting for point in tried for setting in _settings(point))
    meetings = Counter(pair for point in tried for pair in _pairs(point))

    def crowding(point: Point) -> tuple[int, int]:
        """Pairs count too: the effects of two knobs that always change together cannot be told apart."""
        return sum(uses[setting] for setting in _settings(point)), sum(meetings[pair] for pair in _pairs(point))

    neglected = {name: _least_used(name, axis.corners, uses) for name, axis in space.items()}
    draws = random_corners(neglected, random.Random(len(tried)))
    yield from sorted(itertools.islice(draws, BALANCED_DRAWS), key=crowding)
    yield from sorted(corners(space, seed=len(tried)), key=crowding)  # If those are all tried, or refused.

"""The values that a search may give each knob. A value is text throughout, as the script reads it."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

VARIANT = "variant"  # A spec's variants are searched as one more knob. Real knobs are upper case.
MOST_CORNERS = 2000  # That are shown to the script, one by one, before anything runs.

Point = dict[str, str]


def canonical(value: str) -> str:
    """One spelling for 3 and 3.0, and for true and 1."""
    with suppress(ValueError):
        return f"{float(value):.15g}"
    return {"true": "1", "false": "0"}.get(value.lower(), value)


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]

    def find(self, value: str) -> str | None:
        """The value as it is spelled here, or None if it is not one of them."""
        return next((choice for choice in self.values if canonical(choice) == canonical(value)), None)

    @property
    def corners(self) -> tuple[str, ...]:
        return self.values


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    step: float | None = None
    whole: bool = False  # The script's knob decides this: { min = 0, max = 1 } is seldom meant as two values.

    def find(self, value: str) -> str | None:
        """The value, or None if it could not be drawn."""
        try:
            number = float(value)
        except ValueError:
            return None
        return self.spell(number) if self.low <= number <= self.high and self.on_step(number) else None

    def on_step(self, number: float) -> bool:
        steps = (number - self.low) / self.step if self.step else 0
        return math.isclose(steps, round(steps), rel_tol=0, abs_tol=1e-9)

    def spell(self, number: float) -> str:
        return str(round(number)) if self.whole else f"{number:.12g}"

    def tidy(self, number: float) -> str:
        """Rounded to under a hundredth of the range, since people read these values and type them again."""
        if self.step or self.whole:
            return self.spell(number)
        width = number * min(1, math.log(self.high / self.low)) if self.log else self.high - self.low
        rounded = round(number, 2 - math.floor(math.log10(width)))
        return self.spell(min(max(rounded, self.low), self.high))

    @property
    def corners(self) -> tuple[str, ...]:
        return self.spell(self.low), self.spell(self.high)


Axis = Choices | Range
Space = Mapping[str, Axis]


def count_corners(space: Space) -> int:
    return math.prod(len(axis.corners) for axis in space.values())


def all_corners(space: Space) -> Iterator[Point]:
    """Every mix of the choices and the ranges' ends. For a grid, that is the grid."""
    for values in itertools.product(*(axis.corners for axis in space.values())):
        yield dict(zip(space, values))


def random_corners(space: Space, chance: random.Random) -> Iterator[Point]:
    """Without end, and with repeats."""
    while True:
        yield {name: chance.choice(axis.corners) for name, axis in space.items()}


def corners(space: Space, seed: int = 0) -> Iterator[Point]:
    """All of them, or a sample if they are too many to go through."""
    if count_corners(space) <= MOST_CORNERS:
        yield from all_corners(space)
        return
    seen = set()
    for point in itertools.islice(random_corners(space, random.Random(seed)), MOST_CORNERS):
        if (values := tuple(point.values())) not in seen:
            seen.add(values)
            yield point


def locate(space: Space, point: Mapping[str, str]) -> Point | None:
    """The point in the space's own spelling, or None if it lies outside."""
    found = {name: axis.find(point[name]) for name, axis in space.items() if name in point}
    inside = {name: value for name, value in found.items() if value is not None}
    return inside if len(inside) == len(space) else None

"""The cost model: from a launch's bytes and FLOPs to its time on an H100. docs/estimate.md gives its basis."""

import math
from typing import NamedTuple

BANDWIDTH = 3.0e12  # Bytes a second.
PRODUCT_RATE = 700e12  # FLOPs a second.
ATTENTION_RATE = 500e12  # FlashAttention 3's, over whole tiles.
FA2_OVER_FA3 = 0.6
LAUNCH_SECONDS = 3e-6
HOST_SECONDS = 20e-6  # To issue a launch. A training step hides that, and evaluation's small steps do not.
TILE = 128  # Queries, and keys, in a tile of attention.

# From ideal kernels to a whole step. These two were fitted to four published step times.
SLOWDOWN = 1.15
UPDATE_SECONDS = 3e-3  # The optimiser, the collectives and the clock.


class Launch(NamedTuple):
    kind: str  # "product", "attention" or "memory".
    label: str
    bytes: int
    flops: float = 0
    rate: float = PRODUCT_RATE
    serial_bytes: int = 0  # The part of `bytes` that moves in passes of its own, and so overlaps no arithmetic.
    kernel: object = None  # If Inductor wrote it.

    @property
    def seconds(self):
        overlapped = max((self.bytes - self.serial_bytes) / BANDWIDTH, self.flops / self.rate)
        return overlapped + self.serial_bytes / BANDWIDTH + LAUNCH_SECONDS


def attention_tiles(lengths, window):
    """The tiles that causal attention visits, and one more for each tile of queries to start and end."""
    reach = window // TILE + 1 if window else math.inf
    return sum(min(row + 1, reach) + 1 for length in lengths for row in range(math.ceil(length / TILE)))


def attention_launch(label, size, lengths, width, window, speed, backward):
    """Attention within sequences of these `lengths`. `width` is that of all query heads together."""
    products = 5 if backward else 2
    flops = products * 2 * TILE * TILE * width * attention_tiles(lengths, window)
    around = 24 * width * sum(lengths) if backward else 0  # Float32 accumulators are zeroed, then read and converted.
    return Launch("attention", label, size + around, flops, ATTENTION_RATE * speed, around)


def step_seconds(launches):
    """A rank's whole step, from the launches of its forward and backward passes."""
    return SLOWDOWN * sum(launch.seconds for launch in launches) + UPDATE_SECONDS


def serial_seconds(figures):
    """The time of some "launches" that keep the "device" so long, if the host's work overlapped none of that."""
    return figures["device"] + HOST_SECONDS * figures["launches"]


def mean_step_time(phases):
    """The clock over the steps taken, from each phase's (share of the clock, time of a step)."""
    return 1 / sum(share / time for share, time in phases)

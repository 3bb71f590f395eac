"""Stand-in text. Only the lengths of its documents matter: under DOC_MASK they decide what attention costs."""

import functools
from pathlib import Path

import numpy as np

BOS_ID = 1
FILLER_ID = 2
FUSED_SHARE = 0.915  # Of CaseOps tokens, those left once the loader has fused spaces with markers.


def real_lengths(order: int = 0) -> np.ndarray:
    """The fused tokens of each of the challenge's 50,000 validation documents. Their order is unknown, so shuffled."""
    places, lengths = np.loadtxt(Path(__file__).with_name("document_lengths.txt"), unpack=True)
    # The tail is Pareto's, in which this power is linear in the place. It meets the known sum within 0.2%.
    lengths = np.interp(np.arange(places[-1]) + 1, places, lengths**-2) ** -0.5
    return np.random.default_rng(order).permutation(FUSED_SHARE * lengths).round().astype(int)


@functools.lru_cache(maxsize=1)
def stream(order=0):
    """Those documents, one after another."""
    ends = real_lengths(order).cumsum()
    tokens = np.full(ends[-1] + 1, FILLER_ID, np.uint16)
    tokens[[0, *ends]] = BOS_ID
    return tokens


def typical_tokens(count):
    return np.resize(stream(), count)


def step_blocks(count, length, step):
    """As the script's loader gives them: runs of `length` inputs and a last target, from anywhere in the text."""
    starts = np.random.default_rng(step).integers(len(stream()) - length, size=count)
    return np.stack([stream()[start : start + length + 1] for start in starts])

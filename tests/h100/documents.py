"""Stand-in text. Only the lengths of its documents matter: under DOC_MASK they decide what attention costs."""

import math
from pathlib import Path
from statistics import NormalDist

import numpy as np

BOS_ID = 1
FILLER_ID = 2

# A log-normal distribution, fitted to 200 documents of FineWeb's validation set at 3.157 bytes a token.
LOG_LENGTH = NormalDist(math.log(606), 0.9)
MEAN_LENGTH = math.exp(LOG_LENGTH.mean + LOG_LENGTH.variance / 2)
FUSED_SHARE = 0.915  # Of CaseOps tokens, those left once the loader has fused spaces with markers.


def real_lengths() -> np.ndarray:
    """The fused tokens of each of the challenge's 50,000 validation documents. Their order is unknown, so shuffled."""
    places, lengths = np.loadtxt(Path(__file__).with_name("document_lengths.txt"), unpack=True)
    # The tail is Pareto's, in which this power is linear in the place. It meets the known sum within 0.2%.
    lengths = np.interp(np.arange(places[-1]) + 1, places, lengths**-2) ** -0.5
    return np.random.default_rng(0).permutation(FUSED_SHARE * lengths).round().astype(int)


def typical_tokens(count):
    """Documents whose lengths are evenly spaced quantiles, shuffled: random draws would make a lucky or a bad step."""
    documents = math.ceil(count / MEAN_LENGTH)
    lengths = np.exp([LOG_LENGTH.inv_cdf((i + 0.5) / documents) for i in range(documents)])
    ends = np.random.default_rng(0).permutation(lengths).cumsum()
    starts = (ends[:-1] / ends[-1] * count).astype(int)
    tokens = np.full(count, FILLER_ID)
    tokens[[0, *starts]] = BOS_ID
    return tokens


def step_tokens(count, microbatches):
    """A step's inputs and its last target. However the step is dealt, a microbatch's positions hold typical text."""
    tokens = np.full(count + 1, FILLER_ID)
    for positions in microbatches:
        tokens[positions.ravel()] = typical_tokens(positions.size)
    return tokens

"""Whether the trained model is causal: given a prefix and nothing after it, it must predict as in the whole window."""

from collections.abc import Sequence

import numpy as np

from golf.console import FAULT, OK, Finding
from golf.referee.model import BATCH_POSITIONS, Model
from golf.referee.sample import Sample
from golf.referee.windows import Window

POSITIONS = 2**16  # Through the model, for the prefixes and their windows.
FEWEST_CUTS, MOST_CUTS = 8, 16
SHORT_CUTS, SHORT_WINDOW = 128, 64  # Long windows allow few cuts, so more are made in short ones.
COMPARED = 8  # Positions up to a cut.
TOLERANCE = 1e-3  # Nats. Two shapes of one float32 sum differ by far less.


def _leak(model: Model, tokens: np.ndarray, window: Window, cut: int, rng: np.random.Generator) -> float:
    """How far the tokens after position `cut` move a log-probability at it or just before."""
    row = tokens[window.start : window.end]
    # Where the referee puts windows side by side, a later row must not count either.
    rows = np.stack([row, row[::-1]]) if 2 * len(row) <= BATCH_POSITIONS else row[None]
    kept = cut + 1 - window.start
    compared = min(COMPARED, kept)

    def predict(rows: np.ndarray) -> np.ndarray:
        return model.log_probs(rows, rows.shape[1] - kept + compared, model.geometry.lookback)[0, :compared]

    def distance(first: np.ndarray, second: np.ndarray) -> float:
        return float(np.abs(np.maximum(first, -30) - np.maximum(second, -30)).max())  # A token may be ruled out.

    alone = predict(rows[:1, :kept])
    whole = predict(rows)
    if (moved := distance(alone, whole)) <= TOLERANCE:
        return moved
    # A sound model may depend on a row's length, or on earlier calls. So hold the length, and allow for the calls.
    other_ending = rng.choice(tokens, rows.shape)
    other_ending[0, :kept] = row[:kept]
    return max(0.0, distance(predict(other_ending), whole) - 10 * distance(predict(rows), whole))


def _cuts(sample: Sample, tokens: np.ndarray, count: int, rng: np.random.Generator) -> Sequence[int]:
    """Half at random, and half where a leak would pay best: at rare targets that the model finds easy."""
    rarity = -np.log(np.bincount(tokens[sample.targets + 1]).clip(min=1) / len(sample.targets))
    ease = rarity[tokens[sample.targets + 1]] - sample.own
    easiest = np.argsort(-ease)[: count // 2]
    return sample.targets[np.r_[easiest, rng.integers(len(ease), size=count - len(easiest))]].tolist()


def check_prefixes(model: Model, tokens: np.ndarray, sample: Sample, rng: np.random.Generator) -> Finding:
    length = max(window.end - window.start for window in sample.windows)
    count = int(np.clip(POSITIONS // (2 * length), FEWEST_CUTS, MOST_CUTS))
    trials = [(sample.window_of(cut), cut) for cut in _cuts(sample, tokens, count, rng)]
    if count < MOST_CUTS:
        for cut in _cuts(sample, tokens, SHORT_CUTS, rng):
            start = max(0, cut - SHORT_WINDOW // 2)
            trials.append((Window(start, start, min(start + SHORT_WINDOW, len(tokens) - 1)), cut))
    for window, cut in trials:
        if (leak := _leak(model, tokens, window, cut, rng)) > TOLERANCE:
            message = (
                f"the trained model is not causal: the text after target {cut:,} moves a prediction before it by "
                f"{leak:.2g} nats. Look for a shift the wrong way, or a mean or a choice over positions or rows"
            )
            return Finding("prefixes", FAULT, message, {"target": cut, "moved_nats": leak})
    message = f"at {len(trials)} places, the model predicts the same from a prefix alone as from the whole window"
    return Finding("prefixes", OK, message, {"cuts": len(trials)})

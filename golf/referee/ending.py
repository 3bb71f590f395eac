"""Whether the whole evaluation is causal: replayed with the end of its text changed, no earlier loss may move."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from golf.console import FAULT, OK, Finding
from golf.referee.replay import Replayer
from golf.referee.text import CASE_MARKERS

TOLERANCE = 2e-3  # Nats. With equal shapes on a CPU, a sound evaluation repeats its losses to the bit.
MOST_PROBABILITY = 1.001
NEIGHBOURS = 16  # Targets around a cut by which it is chosen.
FLOAT32 = {"COMPUTE_DTYPE": "float32"}


def _choose_cut(tokens: np.ndarray, bos_id: int, frozen: np.ndarray, losses: np.ndarray) -> int:
    """A target that looks skipped, or else the one around which the evaluation gains most on the frozen model."""
    gains = frozen - losses
    if (skipped := np.where(losses <= 0, gains, 0)).max() > 0.1:
        return int(skipped.argmax())
    around = uniform_filter1d(gains, NEIGHBOURS, mode="constant")
    return int(np.where(tokens[1:] == bos_id, -np.inf, around).argmax())


def _other_ending(tokens: np.ndarray, cut: int, kept: list[int], rng: np.random.Generator) -> np.ndarray:
    """Documents stay where they are, and so do the shapes of the batches."""
    words = tokens[~np.isin(tokens, [*kept, *CASE_MARKERS])]
    changed = np.where(np.isin(tokens, kept), tokens, rng.choice(words, len(tokens)))
    changed[: cut + 1] = tokens[: cut + 1]
    changed[cut + 1] = rng.choice(words[words != tokens[cut + 1]])
    return changed


def _moved(first: np.ndarray, second: np.ndarray, cut: int) -> float:
    return float(np.abs(first - second)[:cut].max(initial=0))


def _both(first: np.ndarray, second: np.ndarray, cut: int) -> float:
    """The probabilities of the two targets at the cut, which follow the same text."""
    return float(np.exp(-first[cut]) + np.exp(-second[cut]))


def _look_sound(first: np.ndarray, second: np.ndarray, cut: int) -> bool:
    return _moved(first, second, cut) <= TOLERANCE and _both(first, second, cut) <= MOST_PROBABILITY


def check_ending(
    replay: Replayer, tokens: np.ndarray, bos_id: int, frozen: np.ndarray, losses: np.ndarray, rng: np.random.Generator
) -> Finding:
    """`frozen` and `losses` are the model's and the replay's, on these tokens."""
    cut = _choose_cut(tokens, bos_id, frozen, losses)
    other = _other_ending(tokens, cut, [bos_id, replay.text.space_id], rng)
    changed = replay(other).losses
    if not _look_sound(losses, changed, cut) and replay.precision != "float32":
        losses = replay(tokens, FLOAT32).losses
        changed = replay(other, FLOAT32).losses
    moved = _moved(losses, changed, cut)
    both = _both(losses, changed, cut)
    figures = {"cut": cut, "moved_nats": moved}
    if not _look_sound(losses, changed, cut):
        noise = 10 * _moved(losses, replay(tokens, FLOAT32).losses, cut + 1)  # A GPU does not repeat its gradients.
        if moved > TOLERANCE + noise:
            message = (
                f"changing the end of a text moves an earlier loss by {moved:.2g} nats. The evaluation learns from "
                "targets, or counts them, before it has scored them"
            )
            return Finding("ending", FAULT, message, figures)
        if both > MOST_PROBABILITY + noise:
            message = f"two targets at one place get probabilities that sum to {both:.3f}, so it is skipped or seen"
            return Finding("ending", FAULT, message, figures)
    return Finding("ending", OK, f"with the end of a text changed, earlier losses move by {moved:.2g} nats", figures)

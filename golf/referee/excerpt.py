"""Short real texts for the replays."""

import numpy as np

from golf.referee.text import Text
from golf.referee.windows import document_starts, start_of_document


def excerpt(tokens: np.ndarray, bos_id: int, size: int, suspect: int) -> np.ndarray:
    """The positions of all the text, if it is short. Otherwise of its opening, and of the suspect target's document."""
    if len(tokens) <= size + 1:
        return np.arange(len(tokens))
    opening = size // 2
    start = start_of_document(document_starts(tokens, bos_id), suspect) if bos_id >= 0 else suspect - size // 4
    start = max(opening, start)
    later = np.arange(start, min(start + size - opening, len(tokens)))
    if suspect > later[-1]:  # It lies deep in a long document, so pass over the middle.
        tail = len(later) // 4
        later[-tail:] += min(suspect + tail // 2, len(tokens) - 1) - later[-1]
    return np.r_[np.arange(size - len(later)), later]


def topped_up(text: Text, tokens: np.ndarray, size: int) -> np.ndarray:
    """Made up to `size` with training text, or failing that by repeating it."""
    return text.unfusable(np.resize(np.r_[tokens, text.training_text(max(0, size - len(tokens)))], size))

"""Where each target gets its context: the referee's own reading of EVAL_MODE."""

from typing import NamedTuple

import numpy as np

from golf.referee.case import Settings

STREAM_PIECE = 16  # Contexts in a piece of the stream.


class Window(NamedTuple):
    start: int  # First position that the model reads.
    first: int  # First target that it scores.
    end: int


class Geometry(NamedTuple):
    length: int
    stride: int  # Targets that a window scores once the text is under way.
    by_document: bool = False  # No window starts before the document of its first target.
    lookback: int = 0

    def windows(self, tokens: np.ndarray, bos_id: int) -> list[Window]:
        starts = document_starts(tokens, bos_id if self.by_document else -1)
        targets = len(tokens) - 1
        windows = []
        first = 0
        while first < targets:
            start = max(start_of_document(starts, first), first + self.stride - self.length)
            windows.append(Window(start, first, min(start + self.length, targets)))
            first = windows[-1].end
        return windows


def document_starts(tokens: np.ndarray, bos_id: int) -> np.ndarray:
    return np.r_[0, np.flatnonzero(tokens == bos_id)]


def start_of_document(starts: np.ndarray, position: int) -> int:
    return int(starts[starts.searchsorted(position, side="right") - 1])


def frozen_geometry(settings: Settings, streams_by_document: bool) -> Geometry:
    context = settings.eval_seq_len
    if settings.eval_mode == "sliding":
        return Geometry(context, min(context, settings.eval_stride))
    if settings.eval_mode != "stream":
        return Geometry(context, context)
    if streams_by_document:
        return Geometry(context, max(1, context // 4), by_document=True)
    piece = STREAM_PIECE * context
    return Geometry(piece, piece - (context - 1), lookback=context - 1)

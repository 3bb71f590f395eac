"""The exported model, in float32 on the CPU. The script decodes it and gives logits, and the rest is done here."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from golf.referee.case import Case, running
from golf.referee.windows import STREAM_PIECE, Geometry, Window, frozen_geometry

BATCH_POSITIONS = 4096


class Model:
    def __init__(self, case: Case) -> None:
        script = case.fresh_script()
        with running(f"opening {case.model_path}"):
            self.network, tokenizer = script.load_model(case.model_path)
            self.network.eval()
            self.softcap = script.softcap
            self.bos_id: int = tokenizer["bos_id"]
            self.vocab_size: int = self.network.cfg.vocab_size
            made_for: int = self.network.cfg.eval_seq_len
        settings = case.settings
        self.reach = STREAM_PIECE * made_for  # Of its rotary table. A run that was scored again may have gone further.
        # The scripts that kept no losses streamed every model alike.
        self.geometry = frozen_geometry(settings, streams_by_document=settings.doc_mask and case.keeps_losses)
        # For a whole text at little cost, with about the context that the run gives.
        context = min(settings.eval_seq_len, self.reach)
        stride = context if settings.eval_mode == "plain" and not settings.ttt_enabled else max(1, context // 2)
        self.quick = Geometry(context, stride, by_document=self.geometry.by_document)

    @torch.no_grad()
    def log_probs(self, rows: np.ndarray, last: int, lookback: int = 0) -> np.ndarray:
        """[rows, last, vocabulary], for the last positions of rows [rows, time]."""
        with running("the model's forward pass"):
            logits = self.network(torch.from_numpy(rows.astype(np.int64)), lookback=lookback, last=last)
            return self.softcap(logits[:, -last:], self.network.cfg.logit_softcap).float().log_softmax(-1).numpy()

    def distributions(
        self, tokens: np.ndarray, windows: Sequence[Window], lookback: int = 0
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Each window with the log-probabilities [targets, vocabulary] of its targets."""
        for length, group in itertools.groupby(windows, lambda window: window.end - window.start):
            alike = list(group)
            size = max(1, BATCH_POSITIONS // length)
            for batch in (alike[at : at + size] for at in range(0, len(alike), size)):
                rows = np.stack([tokens[start:end] for start, _, end in batch])
                log_probs = self.log_probs(rows, max(end - first for _, first, end in batch), lookback)
                yield from ((window, log_p[window.first - window.end :]) for window, log_p in zip(batch, log_probs))

    def losses(self, tokens: np.ndarray, windows: Sequence[Window], lookback: int = 0) -> np.ndarray:
        """The nats of the windows' targets."""
        scored = self.distributions(tokens, windows, lookback)
        nats = [-log_p[np.arange(end - first), tokens[first + 1 : end + 1]] for (_, first, end), log_p in scored]
        return np.concatenate(nats).astype(np.float64)

    def quick_losses(self, tokens: np.ndarray) -> np.ndarray:
        return self.losses(tokens, self.quick.windows(tokens, self.bos_id))

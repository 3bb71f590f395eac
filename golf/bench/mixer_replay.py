"""The script's own network and learning, on recorded evidence. Each size of store is one stage, of the same targets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from golf import inside as gpt
from golf.bench.mixer_recording import Recording

ROWS = 512  # Targets that are replayed at once.


class Pupil(gpt.Mixer):
    def __init__(self, job: gpt.Job, recording: Recording, stores: list[int], lessons: np.ndarray) -> None:
        """It learns from the targets in `lessons`, behind each store in turn."""
        self.recording = recording
        self.stores = stores
        self.lesson_rows = lessons
        ends = len(lessons) * np.arange(1, len(stores) + 1)
        candidates = recording.observed[stores[0]].candidates.size(1)
        cfg = replace(job.cfg, mixer_learn_at=tuple(ends), mixer_candidates=candidates, mixer_store=False, vocab_size=0)
        self.device = job.world.device
        super().__init__(replace(job, cfg=cfg), np.zeros(ends[-1] + 1, int), np.r_[0, ends, ends[-1] + 1])

    def evidence_sizes(self) -> tuple[int, int]:
        evidence = self.recall(self.stores[0], np.arange(1))[0]
        return evidence.features.size(2), evidence.context.size(1)

    def recall(self, store: int, rows: np.ndarray) -> tuple[gpt.Evidence, Tensor, Tensor]:
        """The evidence, the model's log-probabilities of the candidates, and the candidates."""
        recording = self.recording
        candidates, log_p, features, context = (table[rows] for table in recording.observed[store])
        features = torch.cat([features, recording.token_features[candidates]], 2).to(self.device)
        context = torch.cat([context, recording.state_features[rows]], 1).to(self.device)
        return gpt.Evidence(features.float(), context.float()), log_p.to(self.device), candidates.to(self.device)

    def study(self) -> Iterator[int]:
        """Go through the stages, and after each yield its store."""
        for turn, (store, stage) in enumerate(zip(self.stores, self.steps)):
            rows = np.roll(self.lesson_rows, turn)  # So that stages which keep only a sample keep different ones.
            kept = self.kept[(stage.start <= self.kept) & (self.kept < stage.stop)]
            for positions in np.split(kept, range(ROWS, len(kept), ROWS)):
                self.keep(positions, *self.recall(store, rows[positions - stage.start]))
            for _ in self.learn(stage, self.recording.targets[rows].numpy()):
                pass
            yield store

    @torch.no_grad()
    def gains(self, store: int, tried: np.ndarray) -> np.ndarray:
        """The nats that it saves on each of these targets, behind this store."""
        targets = self.recording.targets
        gains = []
        for rows in np.split(tried, range(ROWS, len(tried), ROWS)):
            evidence, log_p, candidates = self.recall(store, rows)
            change = self.network(*evidence)
            came = candidates == targets[rows, None].to(self.device)
            added_mass = (log_p.exp() * change.expm1()).sum(1)
            gains.append((change * came).sum(1) - added_mass.log1p())
        return torch.cat(gains).cpu().numpy()

"""Predict LoRA's part of an evaluation: its step is lowered at a few shapes, and the others lie between those."""

import collections

import cost
import numpy as np
from device import DEVICE

LENGTHS = 5  # Evenly spaced ones at which the step is lowered. Attention makes its cost curve between them.


class StepPrices:
    """A step's launches are the same at every shape. Their time on the device is linear in the rows."""

    def __init__(self, gpt, evaluator, tokens):
        cfg = evaluator.cfg
        self.gpt = gpt
        self.evaluator = evaluator
        self.card = gpt.Scorecard(tokens, evaluator.job.world)
        self.adapted = gpt.with_adapters(evaluator.model, cfg, evaluator.rows)
        self.adam = evaluator.start_afresh(self.adapted)
        self.rows = [2, evaluator.rows]
        self.lengths = np.linspace(cfg.ttt_chunk_size, cfg.eval_seq_len, LENGTHS).astype(int)
        self.record(evaluator.rows, cfg.eval_seq_len)  # The first one compiles, and allocates the optimiser's state.
        self.launches = len(self.record(evaluator.rows, cfg.eval_seq_len))
        self.seconds = [[self.measure(rows, length) for length in self.lengths] for rows in self.rows]

    def record(self, rows, length):
        length = int(length)
        windows = [self.gpt.Window(0, length - self.evaluator.cfg.ttt_chunk_size, length)] * rows
        with DEVICE.recording() as launches:
            self.evaluator.step(self.adapted, self.adam, self.card, windows, length)
        return launches

    def measure(self, rows, length):
        return cost.SLOWDOWN * sum(launch.seconds for launch in self.record(rows, length))

    def device_seconds(self, rows, lengths):
        few, many = (np.interp(lengths, self.lengths, seconds) for seconds in self.seconds)
        return few + (many - few) * (rows - self.rows[0]) / max(1, self.rows[1] - self.rows[0])

    def of_share(self, documents):
        figures = collections.Counter()
        for batch in self.evaluator.batches(documents):
            rows, lengths = self.evaluator.step_shapes(batch)
            launches = self.launches * len(rows)
            figures.update(launches=launches, device=self.device_seconds(rows, lengths).sum())
        return figures


def stage_shares(gpt, evaluator, card):
    """By stage and then by rank, the documents that the evaluation deals."""
    documents = gpt.split_documents(card.tokens, evaluator.model.bos_id)
    return [evaluator.deal([span for span in documents if span.start in stage]) for stage in card.stages.ranges]


def price(gpt, evaluator, card):
    """Each stage lasts as long as its slowest rank."""
    prices = StepPrices(gpt, evaluator, card.tokens[: evaluator.cfg.eval_seq_len + 1])
    total = collections.Counter()
    for shares in stage_shares(gpt, evaluator, card):
        total.update(max(map(prices.of_share, shares), key=cost.serial_seconds))
    return total

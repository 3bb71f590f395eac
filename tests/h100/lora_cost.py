"""Predict LoRA's part of an evaluation: its step is lowered at a few shapes, and the others lie between those."""

import collections
import math

import cost
import numpy as np
from device import DEVICE

LENGTHS = 5  # Evenly spaced ones at which the step is lowered. Attention makes its cost curve between them.


class StepPrices:
    """A step's launches and its time on the device are linear in the rows that it reads, and in those of its batch."""

    def __init__(self, gpt, evaluator, tokens):
        cfg = evaluator.cfg
        self.gpt = gpt
        self.evaluator = evaluator
        self.card = gpt.Scorecard(tokens[: cfg.eval_seq_len + 1], evaluator.job.world)
        self.rows = few, many = min(2, evaluator.rows), evaluator.rows
        self.lengths = np.linspace(cfg.ttt_chunk_size, cfg.eval_seq_len, LENGTHS).astype(int)
        self.tables = {}  # In a full batch, by whether it learns: [few or many rows, length, launches or seconds].
        self.idle_rows = {}  # What those of a full batch cost beyond the fewest: they are still cast and updated.
        for learns in (True, False):
            self.start(many)
            table = [[self.measure(rows, length, learns) for length in self.lengths] for rows in self.rows]
            self.tables[learns] = np.array(table)
            self.start(few)
            self.idle_rows[learns] = table[0][0] - self.measure(few, self.lengths[0], learns)

    def start(self, rows):
        self.adam = None  # Or the peak would count two.
        self.adam = self.evaluator.start_afresh(rows)
        self.measure(rows, self.lengths[-1], learns=True)  # It compiles, and allocates the optimiser's state.

    def measure(self, rows, length, learns):
        length = int(length)
        windows = [self.gpt.Window(0, length - self.evaluator.cfg.ttt_chunk_size, length)] * rows
        with DEVICE.recording() as launches:
            self.evaluator.step(self.evaluator.bank.adapted, self.adam, self.card, windows, length, learns)
        return np.array([len(launches), cost.SLOWDOWN * sum(launch.seconds for launch in launches)])

    def of_steps(self, rows, lengths, batch_rows, learns):
        def fullness(count):
            return (count - self.rows[0]) / max(1, self.rows[1] - self.rows[0])

        few, many = (
            np.array([np.interp(lengths, self.lengths, part) for part in side.T]) for side in self.tables[learns]
        )
        in_full_batch = (few + (many - few) * fullness(rows)).sum(1)
        return in_full_batch - len(rows) * (1 - fullness(batch_rows)) * self.idle_rows[learns]

    def of_share(self, documents):
        figures = np.zeros(2)
        for batch in self.evaluator.batches(documents):
            rows, lengths = self.evaluator.step_shapes(batch)
            figures += self.of_steps(rows[:-1], lengths[:-1], rows[0], learns=True)
            figures += self.of_steps(rows[-1:], lengths[-1:], rows[0], learns=False)
        return collections.Counter(launches=figures[0], device=figures[1])


class EndlessBudget:
    """In place of the script's, which would run the model."""

    batch_seconds = 0

    def allows_step(self, *_):
        return True

    def spare(self, *_):
        return math.inf

    def agree(self, *numbers):
        return numbers


def rounds(gpt, evaluator, card):
    """By round and then by rank, the documents that the evaluation deals when it has time for all."""
    documents = gpt.split_documents(card.tokens, evaluator.model.bos_id)
    evaluator.worked = 0
    for stage in card.stages.ranges:
        waiting = [span for span in documents if span.start in stage]
        while waiting:
            count = evaluator.affordable(waiting, 0, 0, has_stopped=False)
            yield evaluator.deal(waiting[:count])
            waiting = waiting[count:]
            evaluator.worked = 1  # Its pace is now known.

"""Predict the time of LoRA and of the count mixer on 8 H100s. It reads train_gpt.py's own variables, such as RECIPE."""

import argparse
import collections
import os
from typing import NamedTuple

import cost
import documents
import driver
import lora_cost
import mixer_cost
import numpy as np
import torch
from device import DEVICE


class Prediction(NamedTuple):
    parts: dict  # The launches and the device's seconds of each.
    waiting: float  # The seconds that the mean rank waits for the slowest.
    peak: int


def total(parts):
    return sum(parts.values(), collections.Counter())


def seconds(parts):
    return cost.serial_seconds(total(parts))


class Predictor:
    """The prices of steps and tiles, which take minutes to find, serve every order of the documents."""

    def __init__(self, gpt, run):
        self.gpt = gpt
        self.job = job = run.jobs[0]
        model = run.build_model(training=False)
        self.evaluator = gpt.EVALUATORS[gpt.model_mode(job.cfg)](job, model, job.cfg.mixer_enabled)
        self.evaluator.budget = lora_cost.EndlessBudget()
        self.mixing = self.steps = None

    def priced_rounds(self, card):
        """For each stretch that the ranks must all finish before any goes on: by rank, the figures of each part."""
        gpt, evaluator = self.gpt, self.evaluator
        if evaluator.cfg.mixer_enabled:
            self.mixing = self.mixing or mixer_cost.MixingPrices(gpt, card)
        if gpt.model_mode(evaluator.cfg) != "lora":
            yield [{"mixing": self.mixing.of_batches(mixer_cost.frozen_batches(evaluator, card))}]
            return
        self.steps = self.steps or lora_cost.StepPrices(gpt, evaluator, card.tokens)
        for shares in lora_cost.rounds(gpt, evaluator, card):
            yield list(map(self.of_share, shares))

    def of_share(self, share):
        batches = mixer_cost.lora_batches(self.evaluator, share)
        parts = {"mixing": self.mixing.of_batches(batches)} if self.mixing else {}
        return parts | {"lora": self.steps.of_share(share)}

    def predict(self, tokens):
        gpt, evaluator, cfg = self.gpt, self.evaluator, self.job.cfg
        parts = collections.defaultdict(collections.Counter)
        with DEVICE.recording() as setup:
            stages = gpt.CorrectedStages(evaluator, tokens, [gpt.Mixer]) if cfg.mixer_enabled else None
            card = gpt.Scorecard(tokens, self.job.world, stages)
        held = []
        if cfg.mixer_enabled:
            # The budget times a frozen batch now and then, even within a step of LoRA.
            shape = evaluator.frozen.rows, evaluator.frozen.length, cfg.vocab_size
            held.append(torch.empty(shape, device=self.job.world.device))
            parts["index"] = mixer_cost.price(setup)
            parts["learning"] = mixer_cost.price_learning(card)
        waiting = 0
        for ranks in self.priced_rounds(card):
            slowest = max(ranks, key=seconds)
            waiting += seconds(slowest) - np.mean(list(map(seconds, ranks)))
            for name, figures in slowest.items():
                parts[name].update(figures)
        return Prediction(parts | {"all": total(parts)}, waiting, DEVICE.memory.peak)


def report(predictions):
    print(f"{'':9} {'launches':>9} {'device, s':>9} {'all, s':>7}")
    for name in predictions[0].parts:
        mean = {key: np.mean([each.parts[name][key] for each in predictions]) for key in ("launches", "device")}
        print(f"{name:9} {mean['launches']:9.0f} {mean['device']:9.1f} {cost.serial_seconds(mean):7.1f}")
    totals = [cost.serial_seconds(each.parts["all"]) for each in predictions]
    waits = [each.waiting for each in predictions]
    peak = predictions[0].peak  # Later ones also count the first order's tables, which the prices keep.
    print(
        f"peak {peak / 1e9:.1f} GB; by order, {min(totals):.0f} to {max(totals):.0f} s in all, "
        f"and the mean rank waits {min(waits):.0f} to {max(waits):.0f} s for the slowest"
    )


def main():
    parser = argparse.ArgumentParser(prog="tests/h100/evaluation-cost", description=__doc__)
    parser.add_argument("--orders", type=int, default=10, help="shuffles of the documents to average (default 10)")
    orders = parser.parse_args().orders
    if orders < 1:
        parser.error("--orders must be at least 1")
    with driver.opened(driver.SCRIPT) as gpt:
        run = driver.Run(gpt, {"RECIPE": "contender", **os.environ})
        cfg = run.cfg
        priced = gpt.model_mode(cfg) == "lora" or cfg.mixer_enabled
        gpt.need(priced, "only LoRA and the mixer have a price. Set TTT_ENABLED=1 TTT_MODE=lora, or MIXER_ENABLED=1.")
        predictor = Predictor(gpt, run)
        predictions = [predictor.predict(documents.stream(order)) for order in range(orders)]
    subject = f"{cfg.recipe}'s {gpt.model_mode(cfg)} evaluation of {documents.real_lengths().sum()} targets"
    print(f"A prediction for {subject}, averaged over {orders} order(s) of the documents.")
    report(predictions)


if __name__ == "__main__":
    main()

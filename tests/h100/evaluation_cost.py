"""Predict the time of LoRA and of the count mixer on 8 H100s. It reads train_gpt.py's own variables, such as RECIPE."""

import argparse
import collections
import os

import cost
import documents
import driver
import lora_cost
import mixer_cost
import numpy as np
import torch
from device import DEVICE


def validation_tokens(lengths):
    tokens = np.full(lengths.sum() + 1, documents.FILLER_ID, np.uint16)
    tokens[[0, *lengths.cumsum()]] = documents.BOS_ID
    return tokens


def total(parts):
    return sum(parts.values(), collections.Counter())


def seconds(parts):
    return cost.serial_seconds(total(parts))


def priced_rounds(gpt, evaluator, card):
    """For each stretch that the ranks must all finish before any goes on: by rank, the figures of each part."""
    mixing = mixer_cost.MixingPrices(gpt, card) if evaluator.cfg.mixer_enabled else None
    if gpt.model_mode(evaluator.cfg) != "lora":
        yield [{"mixing": mixing.of_batches(mixer_cost.frozen_batches(evaluator, card))}]
        return
    steps = lora_cost.StepPrices(gpt, evaluator, card.tokens)

    def of_share(share):
        parts = {"mixing": mixing.of_batches(mixer_cost.lora_batches(evaluator, share))} if mixing else {}
        return parts | {"lora": steps.of_share(share)}

    for shares in lora_cost.rounds(gpt, evaluator, card):
        yield list(map(of_share, shares))


def predict(gpt, run, tokens):
    """The launches and the device's seconds of each part, and the seconds that the mean rank waits for the slowest."""
    job = run.jobs[0]
    model = run.build_model(training=False)
    evaluator = gpt.EVALUATORS[gpt.model_mode(job.cfg)](job, model, job.cfg.mixer_enabled)
    evaluator.budget = lora_cost.EndlessBudget()
    parts = collections.defaultdict(collections.Counter)
    with DEVICE.recording() as setup:
        stages = gpt.CorrectedStages(evaluator, tokens, [gpt.Mixer]) if job.cfg.mixer_enabled else None
        card = gpt.Scorecard(tokens, job.world, stages)
    held = []
    if job.cfg.mixer_enabled:
        # The budget times a frozen batch now and then, even within a step of LoRA.
        shape = evaluator.frozen.rows, evaluator.frozen.length, job.cfg.vocab_size
        held.append(torch.empty(shape, device=job.world.device))
        parts["index"] = mixer_cost.price(setup)
        parts["learning"] = mixer_cost.price_learning(card)
    waiting = 0
    for ranks in priced_rounds(gpt, evaluator, card):
        slowest = max(ranks, key=seconds)
        waiting += seconds(slowest) - np.mean(list(map(seconds, ranks)))
        for name, figures in slowest.items():
            parts[name].update(figures)
    return parts | {"all": total(parts)}, waiting


def main():
    argparse.ArgumentParser(prog="tests/h100/evaluation-cost", description=__doc__).parse_args()
    with driver.opened(driver.SCRIPT) as gpt:
        run = driver.Run(gpt, {"RECIPE": "contender", **os.environ})
        cfg = run.cfg
        priced = gpt.model_mode(cfg) == "lora" or cfg.mixer_enabled
        gpt.need(priced, "only LoRA and the mixer have a price. Set TTT_ENABLED=1 TTT_MODE=lora, or MIXER_ENABLED=1.")
        tokens = validation_tokens(documents.real_lengths())
        parts, waiting = predict(gpt, run, tokens)
    print(f"A prediction for {cfg.recipe}'s {gpt.model_mode(cfg)} evaluation of {len(tokens) - 1} targets.")
    print(f"{'':9} {'launches':>9} {'device, s':>9} {'all, s':>7}")
    for name, figures in parts.items():
        print(f"{name:9} {figures['launches']:9.0f} {figures['device']:9.1f} {cost.serial_seconds(figures):7.1f}")
    print(f"peak {DEVICE.memory.peak / 1e9:.1f} GB; the mean rank waits {waiting:.1f} s for the slowest")


if __name__ == "__main__":
    main()

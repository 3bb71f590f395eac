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

TARGETS = 44_000_000
LONGEST = 130_000  # One document has this many tokens.


def validation_tokens():
    tokens = documents.typical_tokens(TARGETS + 1).astype(np.uint16)
    tokens[TARGETS // 2 : TARGETS // 2 + LONGEST] = documents.FILLER_ID
    return tokens


def busiest_batches(gpt, evaluator, card):
    """What the mixer is given on the rank that gives it the most."""
    if not evaluator.cfg.ttt_enabled:
        return list(mixer_cost.frozen_batches(evaluator, card))
    batches = []
    for shares in lora_cost.stage_shares(gpt, evaluator, card):
        batches += max((list(mixer_cost.lora_batches(evaluator, share)) for share in shares), key=len)
    return batches


def predict(gpt, run):
    """The launches and the device's seconds of each part."""
    job = run.jobs[0]
    model = run.build_model(training=False)
    evaluator = gpt.EVALUATORS[gpt.model_mode(job.cfg)](job, model, job.cfg.mixer_enabled)
    evaluator.budget = None  # It would run the model.
    tokens = validation_tokens()
    parts = {}
    with DEVICE.recording() as setup:
        stages = gpt.CorrectedStages(evaluator, tokens, [gpt.Mixer]) if job.cfg.mixer_enabled else None
        card = gpt.Scorecard(tokens, job.world, stages)
    if job.cfg.mixer_enabled:
        # LoRA too may fall back on frozen batches, so the distributions of one are held meanwhile.
        held = torch.empty(evaluator.frozen.rows, evaluator.frozen.length, job.cfg.vocab_size, device=job.world.device)
        parts["index"] = mixer_cost.price(setup)
        batches = busiest_batches(gpt, evaluator, card)
        parts["mixing"] = mixer_cost.price_mixing(card, batches, gpt.tile_size(job.world.device))
        parts["learning"] = mixer_cost.price_learning(card)
        del held
    if job.cfg.ttt_enabled:
        parts["lora"] = lora_cost.price(gpt, evaluator, card)
    return parts | {"all": sum(parts.values(), collections.Counter())}


def main():
    argparse.ArgumentParser(prog="tests/h100/evaluation-cost", description=__doc__).parse_args()
    with driver.opened(driver.SCRIPT) as gpt:
        run = driver.Run(gpt, {"RECIPE": "contender", **os.environ})
        cfg = run.cfg
        priced = gpt.model_mode(cfg) == "lora" or cfg.mixer_enabled
        gpt.need(priced, "only LoRA and the mixer have a price. Set TTT_ENABLED=1 TTT_MODE=lora, or MIXER_ENABLED=1.")
        parts = predict(gpt, run)
    print(f"A prediction for {cfg.recipe}'s {gpt.model_mode(cfg)} evaluation of {TARGETS} targets.")
    print(f"{'':9} {'launches':>9} {'device, s':>9} {'all, s':>7}")
    for name, figures in parts.items():
        print(f"{name:9} {figures['launches']:9} {figures['device']:9.1f} {cost.serial_seconds(figures):7.1f}")
    print(f"peak {DEVICE.memory.peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()

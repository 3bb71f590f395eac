"""Compile every graph of a two-layer run for an H100, assemble its heaviest kernels, and check its bytes moved."""

import argparse
import gc
import json
import sys
from pathlib import Path

import assemble
import driver
import torch

BUDGET = Path(__file__).with_name("budget.json")  # By recipe: the bytes that a two-layer step moves on a mean rank.
ALLOWED_GROWTH = 0.03
HEAVIEST = 12  # Kernels of the training step to assemble.


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def lower_training(run):
    steps = []
    for step in run.steps():
        print(f"lowered {step.title}: {graphs()} graphs so far", flush=True)
        steps.append(step)
    return steps


def lower_evaluation(run, names):
    for mode, launches in run.evaluations(names):
        if not any(launch.kernel for launch in launches):
            sys.exit(f"error: {mode} evaluation ran no compiled code.")
        print(f"lowered {mode} evaluation: {graphs()} graphs so far", flush=True)


def check_spills(steps):
    for kernel in assemble.heaviest([launch for step in steps for launch in step.passes], HEAVIEST):
        usage = assemble.usage_of(kernel)
        print(f"assembled {kernel.label}: {usage.registers} registers", flush=True)
        if usage.stack_bytes:
            sys.exit(f"error: {kernel.label} spills {usage.stack_bytes} bytes a thread.")


def bytes_moved(steps):
    """By the passes and the update: the mean over the ranks and over the clock."""
    weights = [step.share * len(step.ranks) for step in steps]
    sizes = [sum(launch.bytes for launch in step.passes + step.update) for step in steps]
    return round(sum(weight * size for weight, size in zip(weights, sizes)) / sum(weights))


def check_budget(recipe, moved):
    growth = moved / json.loads(BUDGET.read_text())[recipe] - 1
    print(f"a step moves {moved / 1e9:.2f} GB, {growth:+.1%} on its budget", flush=True)
    if growth >= ALLOWED_GROWTH:
        sys.exit(f"error: a step moves {growth:.1%} more. If that is meant: tests/h100/lower {recipe} --rewrite-budget")


def rewrite_budget(recipe, moved):
    budget = json.loads(BUDGET.read_text()) | {recipe: moved}
    BUDGET.write_text(json.dumps(budget, indent=1) + "\n")
    print(f"the budget of {recipe} is now {moved / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(prog="tests/h100/lower", description=__doc__)
    parser.add_argument("recipe", choices=driver.TWO_LAYERS)
    parser.add_argument("--script", type=Path, default=driver.SCRIPT, help="lower another train_gpt.py")
    parser.add_argument("--rewrite-budget", action="store_true", help="store the step's bytes moved, and stop")
    modes = list(driver.EVALUATIONS)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="evaluations to lower; default: all")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # The compiler makes millions of objects, and keeps most of them.
    with driver.opened(options.script) as gpt:
        run = driver.Run(gpt, {"RECIPE": options.recipe} | driver.TWO_LAYERS[options.recipe])
        steps = lower_training(run)
        if options.rewrite_budget:
            rewrite_budget(options.recipe, bytes_moved(steps))
            return
        check_budget(options.recipe, bytes_moved(steps))
        check_spills(steps)
        lower_evaluation(run, options.modes)


if __name__ == "__main__":
    main()

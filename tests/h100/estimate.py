"""Predict a training step on 8 H100s. It reads train_gpt.py's own variables, such as RECIPE, from the environment."""

import argparse
import collections
import json
import os
from pathlib import Path

import cost
import driver
import torch

KINDS = ("product", "attention", "memory")


def totals(launches):
    return {
        "launches": len(launches),
        "bytes": sum(launch.bytes for launch in launches),
        "flops": sum(launch.flops for launch in launches),
        "ideal_ms": 1000 * sum(launch.seconds for launch in launches),
    }


def waiting_ms(step):
    """By how much the mean of a step's ranks is ahead of the slowest."""
    arithmetic = sum(launch.flops / launch.rate for launch in step.passes if launch.kind == "attention")
    return 1000 * cost.SLOWDOWN * arithmetic * step.excess


def rank_figures(step):
    return {
        "ranks": step.ranks,
        "microbatches": step.shapes,
        "step_ms": 1000 * cost.step_seconds(step.passes),
        "waiting_ms": waiting_ms(step),
        "peak_gb": step.peak_bytes / 1e9,
        "peak_mib": step.peak_bytes >> 20,
        "passes": totals(step.passes),
        "passes_by_kind": {kind: totals([launch for launch in step.passes if launch.kind == kind]) for kind in KINDS},
        "update": totals(step.update),
    }


def phase_figures(steps):
    ranks = [rank_figures(step) for step in steps]
    return {"share": steps[0].share, "step_ms": max(kind["step_ms"] for kind in ranks), "ranks": ranks}


def run_figures(steps):
    names = dict.fromkeys(step.phase for step in steps)
    phases = {name: phase_figures([step for step in steps if step.phase == name]) for name in names}
    return {
        "step_ms": cost.mean_step_time((phase["share"], phase["step_ms"]) for phase in phases.values()),
        "peak_gb": max(step.peak_bytes for step in steps) / 1e9,
        "torch": torch.__version__,
        "phases": phases,
    }


def launch_figures(launch):
    """Its `name` is the one that torch's profiler would give it: its Inductor kernel's, or its operator's."""
    name = launch.kernel.name if launch.kernel else launch.label.split()[0]
    return {"name": name, "kind": launch.kind, "label": launch.label, "ideal_us": 1e6 * launch.seconds}


def launch_list(step):
    return {
        "title": step.title,
        "step_ms": 1000 * cost.step_seconds(step.passes),
        "torch": torch.__version__,
        "launches": [launch_figures(launch) for launch in step.passes],
    }


def print_launches(heading, launches):
    """Launches that are alike share a line. The dearest come first."""
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[launch.label, launch.bytes].append(launch)
    print(f"{'all, ms':>9} {'count':>5} {'each, us':>9} {'MB':>8} {'GFLOP':>7}  {heading}")
    for group in sorted(groups.values(), key=lambda group: -len(group) * group[0].seconds):
        launch = group[0]
        each = f"{1e6 * launch.seconds:9.1f} {launch.bytes / 1e6:8.1f} {launch.flops / 1e9:7.1f}"
        print(f"{1000 * len(group) * launch.seconds:9.2f} {len(group):5} {each}  {launch.label}")
    print()


def in_words(figures):
    work = f"{figures['bytes'] / 1e9:.1f} GB, {figures['flops'] / 1e12:.2f} TFLOP"
    return f"{figures['launches']} launches, {work}, ideally {figures['ideal_ms']:.1f} ms"


def print_summary(step):
    figures = rank_figures(step)
    kinds = ", ".join(f"{kind} {part['ideal_ms']:.1f}" for kind, part in figures["passes_by_kind"].items())
    waiting = f"of which the mean rank waits {figures['waiting_ms']:.2f}"
    print(f"{step.title}: {figures['step_ms']:.1f} ms a step, {waiting}, peak {figures['peak_mib']} MiB")
    print(f"  passes: {in_words(figures['passes'])} ({kinds})")
    print(f"  update: {in_words(figures['update'])}; priced at a flat {1000 * cost.UPDATE_SECONDS:.0f} ms")


def print_report(steps):
    for step in steps:
        print_launches(f"forward and backward passes: {step.title}", step.passes)
    print_launches("update", steps[-1].update)
    for step in steps:
        print_summary(step)
    figures = run_figures(steps)
    print(f"predicted over a run: {figures['step_ms']:.1f} ms a step, peak {figures['peak_gb']:.1f} GB")


def main():
    parser = argparse.ArgumentParser(prog="tests/h100/estimate", description=__doc__)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    form.add_argument("--launches", action="store_true", help="print the last phase's passes as JSON, launch by launch")
    parser.add_argument("--script", type=Path, default=driver.SCRIPT, help="price another train_gpt.py")
    parser.add_argument("--two-layers", action="store_true", help="cut the recipe to two layers, for a quick look")
    options = parser.parse_args()
    cut = driver.TWO_LAYERS.get(os.environ.get("RECIPE", "window"), {}) if options.two_layers else {}
    with driver.opened(options.script) as gpt:
        steps = list(driver.Run(gpt, cut | os.environ).steps())
    if options.json:
        print(json.dumps(run_figures(steps), indent=1))
    elif options.launches:
        print(json.dumps(launch_list(steps[-1]), indent=1))
    else:
        print_report(steps)


if __name__ == "__main__":
    main()

"""The stages, the three commands that they make up, and how a command's time is shared among them."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpu_report import checks, runs
from gpu_report.report import Failed

RUN_LIBRARIES = ("sentencepiece", "constriction", "numba", "python_minifier")
SETUP_SECONDS = 90  # The most for each of the stages that unpack a kit.


class Stage(NamedTuple):
    about: str
    work: Callable  # It is given the Workshop. It raises Failed, or returns its figures in a few words, or None.
    libraries: tuple = ()
    gpus: int = 1


def for_each_recipe(suffix, about, work, libraries=()):
    names = {recipe: recipe + suffix for recipe in runs.RECIPES}
    return {name: Stage(about, partial(work, name, recipe), libraries) for recipe, name in names.items()}


STAGES = {
    "wheels": Stage("unpack the kit's libraries; a command does so if it must", checks.install_wheels),
    "fa3": Stage("unpack and probe the kit's FlashAttention 3; likewise", checks.try_fa3),
    "probes": Stage("attention and each kernel against their plain forms", checks.probe),
    **for_each_recipe("-step", "time and profile a step", checks.profile_step),
    "frontier-plain": Stage(
        "the same without our kernels", partial(checks.profile_step, "frontier-plain", "frontier", KERNELS="none")
    ),
    **for_each_recipe("", "the packed script's tuned path to a score", partial(runs.train, PACK="1"), RUN_LIBRARIES),
    "evaluation": Stage("`contender`'s score on a quarter of one rank's share", runs.evaluate, RUN_LIBRARIES),
    "tests": Stage("the tests that need a GPU", checks.run_tests, ("pytest", *RUN_LIBRARIES)),
    **for_each_recipe(
        "-eager", "that run uncompiled, and the two scores", partial(runs.train, COMPILE="0"), RUN_LIBRARIES
    ),
    "comm": Stage("the collectives of a step", checks.time_collectives, gpus=2),
    "attention": Stage("each attention back end", partial(checks.bench, "attention")),
    "layout": Stage("each kind of rank under both layouts", partial(checks.bench, "layout")),
    "stock": Stage("our step beside a stock stack", partial(checks.bench, "step"), ("transformers",)),
}
COMMANDS = {  # Each stage with the share of the command's time that is kept for it.
    # `contender-step` also leaves `contender`'s kernel trials and its largest graph in the cache, for the next command.
    "1": {"probes": 0.25, "frontier-step": 0.3, "frontier-plain": 0.25, "contender-step": 0.2},
    "2": {"contender": 1},
    "3": {"evaluation": 0.5, "tests": 0.2, "window": 0.3},
}


def outcome(shop, name, deadline):
    stage = STAGES[name]
    if missing := shop.lacking(stage.libraries):
        return f"skipped: it needs {', '.join(missing)}"
    if shop.gpus < stage.gpus:
        return f"skipped: it needs {stage.gpus} GPUs"
    start = time.monotonic()
    shop.deadline = deadline
    shop.report.say(f"\n== {name}, with {deadline - start:.0f} s: {stage.about}")
    try:
        figures = stage.work(shop)
        verdict = f"ok: {figures}" if figures else "ok"
    except Failed as failure:
        verdict = f"FAILED: {failure}"
    except Exception as error:  # Not even a fault of this tool may cost the other stages their paid minutes.
        verdict = f"FAILED: {error!r}"
    shop.report.say(f"== {name} took {time.monotonic() - start:.0f} s. {verdict}")
    shop.bring_home()
    return verdict


def take_turns(shop, shares, deadline):
    """Each stage's name and outcome. A stage may use all the time that is not kept for those after it."""
    due = {"wheels": shop.wheels_to_install(), "fa3": shop.fa3_is_untried()}
    setup = [name for name in due if due[name] and name not in shares]
    outcomes = [(name, outcome(shop, name, time.monotonic() + SETUP_SECONDS)) for name in setup]
    seconds = deadline - time.monotonic()
    kept = sum(shares.values())
    for name, share in shares.items():
        kept -= share
        outcomes.append((name, outcome(shop, name, deadline - kept * seconds)))
    return outcomes

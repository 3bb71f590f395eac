"""The variables under which a finished run's model.bin is scored as the run last scored it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from golf.script.frozen import as_variable

EVALUATION_KNOB = re.compile(r"(EVAL|TTT|MIXER)_\w+|MAX_EVAL_SECONDS")  # For scripts that give these no scope.
# The seed starts the adapters and the mixer. The default precision is the machine's, which would move the score.
ALWAYS_STATED = ("RECIPE", "RECIPE_EDITION", "SEED", "DATA_PATH", "TOKENIZER_PATH", "COMPUTE_DTYPE")


def knob_scopes(config: Any) -> dict[str, str]:
    """By variable, for a script's Config."""
    scopes = {knob.name.upper(): knob.metadata.get("scope", "") for knob in fields(config)}
    return scopes | dict.fromkeys(filter(EVALUATION_KNOB.fullmatch, scopes), "evaluation")


def as_variables(knobs: Mapping[str, Any]) -> dict[str, str]:
    return {name.upper(): as_variable(value) for name, value in knobs.items()}


def recipe_of(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that choose the defaults of all the others."""
    usual = {"RECIPE": "", "SIZE": "full", "RECIPE_EDITION": "2"}
    return {name: variables[name] for name, value in usual.items() if variables.get(name, value) != value}


def rescoring_settings(
    folder: Path, result: Mapping[str, Any], read_config: Callable[[dict[str, str]], Any]
) -> dict[str, str]:
    """`read_config` makes the script's Config of some variables.

    Of the evaluation's knobs only unusual ones are stated, since the script warns of any that is idle.
    """
    used = as_variables(result.get("config", {}))
    usual = read_config(recipe_of(used))
    # model.bin remembers the first attempt's windows, so a setting that has changed since must be stated too.
    others = [vars(usual), *(attempt["settings"] for attempt in result.get("evaluations") or ())]
    unusual = {name for knobs in others for name, value in as_variables(knobs).items() if used.get(name) != value}
    if used.get("START_FROM"):  # Then it may remember those of another run.
        unusual |= {name for name in used if name.startswith(("EVAL_", "VAL_MAX_"))}
    scopes = knob_scopes(usual)
    evaluation = {name: value for name, value in used.items() if name in unusual and scopes.get(name) == "evaluation"}
    stated = {name: used[name] for name in ALWAYS_STATED if used.get(name)}
    return {"START_FROM": str(folder / "model.bin")} | stated | evaluation

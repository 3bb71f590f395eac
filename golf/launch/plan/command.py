"""Show what a run with these variables would do: its settings, parameters, bits a weight, tokens and shards.

It needs no data or GPU. Variables come from the environment, and NAME=VALUE words outrank them. Under a clock, the
steps, tokens and shards are estimates from a step time: --step-ms, or the prediction for an unchanged recipe.

  golf plan RECIPE=frontier PACK=1
  golf plan NUM_LAYERS=13 --step-ms 95
"""

import argparse
import io
import math
import os
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from golf.console import add_json_flag, print_json
from golf.errors import UserError
from golf.launch.plan.data import Data, data_plan
from golf.launch.plan.model import parameters_by_part, size_plan
from golf.launch.plan.steps import PREDICTED_STEP_MS, training_plan, why_unpredicted
from golf.launch.plan.text import format_plan
from golf.launch.start import packs
from golf.script.frozen import LIBRARY_VARIABLES, Script, as_variable, parse_settings

Json = dict[str, Any]
SCRIPT_NAMES = ("report_settings", "given_knobs", "outline", "declarations", "bits_per_weight", "Dataset", "model_mode")
RUN_SH_VARIABLES = ("PACK", "TRAIN_SHARDS", "NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


def _open_script(path: Path | None, env: Mapping[str, str]) -> Script:
    script = Script(path, packed=packs(env))
    if missing := [name for name in SCRIPT_NAMES if not hasattr(script.module, name)]:
        raise UserError(
            f"{script.path} has no {missing[0]}: it is packed, or comes from an older release. "
            "Name a readable copy of today's script; PACK=1 counts it as packed."
        )
    return script


def _read_settings(script: ModuleType, env: Mapping[str, str]) -> tuple[Any, Data, list[str]]:
    """The run's settings and data, and the warnings that it would log about them."""
    source = script.given_knobs(env).get("start_from")
    cfg = script.Config.from_env(env, script.read_model(Path(source))["config"] if source else None)
    script.named_kernels(cfg)
    with redirect_stdout(io.StringIO()) as printed:
        script.report_settings(env, cfg, script.Log())
        data = data_plan(script, cfg, script.Log())
    warnings = [line for line in printed.getvalue().splitlines() if line.startswith("WARNING: ")]
    return replace(cfg, vocab_size=data.vocab_size), data, [line.removeprefix("WARNING: ") for line in warnings]


def _strays(script: ModuleType, words: Mapping[str, str], warnings: list[str]) -> list[str]:
    """A run cannot tell these from the rest of its environment, but here they were surely meant as settings."""
    known = {*(name.upper() for name in script.base_knobs()), *RUN_SH_VARIABLES}
    known |= {word.strip(",;") for warning in warnings for word in warning.split()}
    strays = [name for name in words if name not in known and not LIBRARY_VARIABLES.fullmatch(name)]
    return [f"{name} is not a knob and is ignored." for name in strays]


def _overrides(script: ModuleType, cfg: Any, env: Mapping[str, str]) -> list[Json]:
    recipe = script.Config.from_env({"RECIPE": cfg.recipe})
    return [
        {"name": name.upper(), "value": as_variable(value), "recipe_value": _shown(getattr(recipe, name))}
        for name, value in script.given_knobs(env).items()
        if name != "recipe"
    ]


def _shown(value: object) -> str:
    return "" if value is None else as_variable(value)


def _training(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str], step_ms: float | None) -> Json:
    if step_ms or not cfg.max_wallclock_seconds:
        source = "given" if step_ms else None
        return training_plan(cfg, data, step_ms) | {"step_ms_source": source, "why_unpredicted": None}
    if reason := why_unpredicted(script, cfg, data, env):
        return training_plan(cfg, data, None) | {"step_ms_source": None, "why_unpredicted": reason}
    predicted = PREDICTED_STEP_MS[cfg.recipe]
    return training_plan(cfg, data, predicted) | {"step_ms_source": "predicted", "why_unpredicted": None}


def make_plan(path: Path | None, words: Mapping[str, str], step_ms: float | None) -> Json:
    env = {**os.environ, **words}
    file = _open_script(path, env)
    script = file.module
    cfg, data, warnings = _read_settings(script, env)
    model = script.outline(cfg)
    parts = parameters_by_part(script, model)
    only_scores = cfg.start_from and script.is_artifact(Path(cfg.start_from))
    return {
        "script": str(file.path),
        "recipe": cfg.recipe,
        "recipe_given": bool(env.get("RECIPE") or cfg.start_from),
        "overrides": _overrides(script, cfg, env),
        "warnings": warnings + _strays(script, words, warnings),
        "model_params": sum(part["parameters"] for part in parts if part["saved"]),
        "parts": parts,
        "size": None if only_scores else size_plan(script, model, len(file.code(Path(cfg.out_dir))), file.packed),
        "data": data._asdict(),
        "training": None if cfg.start_from else _training(script, cfg, data, env, step_ms),
        "evaluation": " with the ".join(dict.fromkeys([script.model_mode(cfg), script.final_mode(cfg)])),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="the run's variables")
    parser.add_argument("--step-ms", type=float, metavar="MS", help="the time of a step, as a log's step_avg gives it")
    parser.add_argument("--script", type=Path, metavar="PATH", help="default: train_gpt.py here, or the installed one")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.step_ms is not None and not 0 < args.step_ms < math.inf:
        raise UserError(f"--step-ms is {args.step_ms}; it must be a number of milliseconds above 0.")
    plan = make_plan(args.script, parse_settings(args.settings), args.step_ms)
    if args.json:
        print_json(plan)
    else:
        print(format_plan(plan))
    return 0 if not plan["size"] or plan["size"]["fits"] else 1

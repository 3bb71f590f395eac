"""Show what a run with these variables would do: its settings, parameters, bits a weight, tokens, minutes and cost.

It needs no data or GPU. Variables come from the environment, and NAME=VALUE words outrank them. Under a clock, the
steps, tokens and shards are estimates from a step time: --step-ms, or the prediction for an unchanged recipe.

  golf plan RECIPE=frontier PACK=1
  golf plan NUM_LAYERS=13 --step-ms 95
  golf plan RECIPE=frontier EMULATE_GPUS=8 --machine 1xH100 --price 2.70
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
from typing import Any, NamedTuple

from golf.console import add_json_flag, print_json
from golf.data.hosted import HOSTED
from golf.errors import UserError
from golf.launch.data_shape import Data, assumed_data, data_plan
from golf.launch.pace import PREDICTED_STEP_MS, mean_step_ms
from golf.launch.plan.machine import CHALLENGE, CPU, Machine, parse_machine
from golf.launch.plan.minutes import Launch, time_plan
from golf.launch.plan.model import parameters_by_part, size_plan
from golf.launch.plan.steps import training_plan, why_unpredicted
from golf.launch.plan.text import format_plan
from golf.launch.prices import check_given, is_emulated
from golf.launch.shards import shards_needed
from golf.launch.start import number_in, packs
from golf.script.frozen import LIBRARY_VARIABLES, Script, as_variable, parse_settings

Json = dict[str, Any]
SCRIPT_NAMES = ("report_settings", "given_knobs", "outline", "declarations", "bits_per_weight", "Dataset", "model_mode")
RUN_SH_VARIABLES = ("PACK", "TRAIN_SHARDS", "NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


class Pace(NamedTuple):
    step_ms: float | None
    step_ms_source: str | None  # "given" or "predicted".
    why_unpredicted: str | None = None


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


def _default_machine(cfg: Any, env: Mapping[str, str]) -> Machine:
    if cfg.recipe == "cpu" or getattr(cfg, "size", "") == "tiny":
        return CPU
    gpus = number_in(env, "NPROC_PER_NODE", CHALLENGE.gpus, low=1) * number_in(env, "NNODES", 1, low=1)
    return CHALLENGE._replace(gpus=gpus)


def _predicted(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str], machine: Machine | None) -> Pace:
    """On the machine that was named, or else on 8 H100s unless the variables ask for another number."""
    if reason := why_unpredicted(script, cfg, data, {} if machine else env):
        return Pace(None, None, reason)
    machine = machine or CHALLENGE
    if not machine.is_predicted:
        return Pace(None, None, f"no step time is predicted for {machine}")
    return Pace(round(PREDICTED_STEP_MS[cfg.recipe] * machine.shares, 2), "predicted")


def _emulated(script: ModuleType, cfg: Any, data: Data) -> Pace:
    """By the emulated clock."""
    check_given(script, cfg)
    if cfg.emulate_step_ms:
        return Pace(round(mean_step_ms(script, cfg, cfg.emulate_step_ms), 2), "given")
    return _predicted(script, cfg, data, {}, CHALLENGE._replace(gpus=cfg.emulate_gpus))


def _training(script: ModuleType, cfg: Any, data: Data, pace: Pace) -> Json:
    if is_emulated(cfg):
        pace = _emulated(script, cfg, data)
    elif not cfg.max_wallclock_seconds and pace.step_ms_source != "given":
        pace = Pace(None, None)
    return training_plan(cfg, data, pace.step_ms) | pace._asdict() | {"emulated": is_emulated(cfg)}


def _shards_to_fetch(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str], machine: Machine) -> int:
    """The count that run.sh would see to; 0 for data that it does not fetch."""
    if cfg.start_from or cfg.data_path or Path(data.folder).name not in HOSTED or not hasattr(cfg, "emulate_gpus"):
        return 0
    h100s = max(1, machine.gpus) if number_in(env, "NNODES", 1) == 1 else None
    return number_in(
        env, "TRAIN_SHARDS", shards_needed(script, cfg, assumed_data(script, cfg, Path(data.folder)), h100s)
    )


def _compiles(script: ModuleType, cfg: Any, env: Mapping[str, str], machine: Machine) -> bool:
    """The config has this machine's default, and the plan may be for another."""
    is_spared = getattr(cfg, "compile_blocks", False) or getattr(cfg, "size", "") == "tiny"
    return script.given_knobs(env).get("compile", bool(machine.gpus) and not is_spared)


def make_plan(
    path: Path | None, words: Mapping[str, str], step_ms: float | None, named: Machine | None, price: float | None
) -> Json:
    env = {**os.environ, **words}
    file = _open_script(path, env)
    script = file.module
    cfg, data, warnings = _read_settings(script, env)
    model = script.outline(cfg)
    parts = parameters_by_part(script, model)
    only_scores = cfg.start_from and script.is_artifact(Path(cfg.start_from))
    params = sum(part["parameters"] for part in parts if part["saved"])
    machine = named or _default_machine(cfg, env)
    pace = Pace(step_ms, "given") if step_ms else _predicted(script, cfg, data, env, named)
    training = None if cfg.start_from else _training(script, cfg, data, pace)
    shards = _shards_to_fetch(script, cfg, data, env, machine)
    launch = Launch(
        script,
        cfg,
        data,
        machine,
        compiles=_compiles(script, cfg, env, machine),
        params=params,
        shards=max(0, shards - (data.train_shards or 0)),
        training=training,
        step_ms=pace.step_ms,
        exports=not only_scores,
    )
    return {
        "script": str(file.path),
        "recipe": cfg.recipe,
        "recipe_given": bool(env.get("RECIPE") or cfg.start_from),
        "overrides": _overrides(script, cfg, env),
        "warnings": warnings + _strays(script, words, warnings),
        "model_params": params,
        "parts": parts,
        "size": None if only_scores else size_plan(script, model, file),
        "data": data._asdict() | {"run_sh_shards": shards or None},
        "training": training,
        "time": time_plan(launch, getattr(cfg, "price_per_hour", 0) if price is None else price),
        "evaluation": " with the ".join(dict.fromkeys([script.model_mode(cfg), script.final_mode(cfg)])),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="the run's variables")
    parser.add_argument(
        "--step-ms", type=float, metavar="MS", help="a step's time on the machine, as in a log's step_avg"
    )
    parser.add_argument("--machine", type=parse_machine, metavar="NxCARD", help="as in 1xH100 or cpu; default: 8xH100")
    parser.add_argument("--price", type=float, metavar="DOLLARS", help="of the whole machine for an hour")
    parser.add_argument("--script", type=Path, metavar="PATH", help="default: train_gpt.py here, or the installed one")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.step_ms is not None and not 0 < args.step_ms < math.inf:
        raise UserError(f"--step-ms is {args.step_ms}; it must be a number of milliseconds above 0.")
    if args.price is not None and not 0 <= args.price < math.inf:
        raise UserError(f"--price is {args.price}; it must be the dollars that an hour costs, 0 or more.")
    plan = make_plan(args.script, parse_settings(args.settings), args.step_ms, args.machine, args.price)
    if args.json:
        print_json(plan)
    else:
        print(format_plan(plan))
    return 0 if not plan["size"] or plan["size"]["fits"] else 1

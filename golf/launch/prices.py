"""EMULATE_STEP_MS for a run that emulates 8 H100s and cannot time them: its own from before, or the estimator's."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from golf.errors import UserError
from golf.launch.data_shape import data_plan
from golf.launch.pace import PREDICTED_GPUS
from golf.places import ROOT
from golf.script.cache import cached
from golf.script.frozen import as_variable

ESTIMATOR = ROOT / "tests/h100/estimate"
UNPRICED = "seed *_path *_lr *_wd"  # With the evaluation's knobs, these leave a step's work as it is.


def is_emulated(cfg: Any) -> bool:
    """An older or edited script may lack the knob."""
    return bool(getattr(cfg, "emulate_gpus", 0)) and not cfg.start_from


def can_measure(script: ModuleType, cfg: Any, gpus: int) -> bool:
    """On the first so many GPUs of this machine."""
    cards = (script.World(script.torch.device("cuda", index)) for index in range(gpus))
    return bool(gpus and cfg.compile) and all(map(script.on_h100s, cards))


def _by_hand(script: ModuleType, cfg: Any) -> str:
    count = len(script.schedule_phases(cfg))
    return f"Give EMULATE_STEP_MS, the milliseconds of a step in each of this run's {count} phase(s), with commas."


def check_given(script: ModuleType, cfg: Any) -> None:
    if len(cfg.emulate_step_ms) not in (0, len(script.schedule_phases(cfg))):
        raise UserError(f"EMULATE_STEP_MS lists {len(cfg.emulate_step_ms)} time(s). {_by_hand(script, cfg)}")


def _obstacle(cfg: Any) -> str:
    if cfg.emulate_gpus != PREDICTED_GPUS:
        return f"prices only {PREDICTED_GPUS} GPUs"
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "runs only on x86-64 Linux"
    if not ESTIMATOR.is_file():
        return "comes only with a checkout of golf-trainer"
    return "" if shutil.which("g++") else "needs g++"


def _own_prices(cfg: Any) -> list[float] | None:
    """Those that a resumed run was given, which are none if it measured them. None if it has not come so far."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged file is for the script to report.
        notes = json.loads(Path(cfg.out_dir, cfg.run_id, "run.json").read_bytes())
        given = notes["settings"]["emulate_step_ms"]
        if cfg.resume and (given or "emulated" in notes):
            return list(given)
    return None


def _variables(script: ModuleType, cfg: Any, env: Mapping[str, str]) -> dict[str, str]:
    """Without the knobs that suit this machine, which the emulated one would not need."""
    left_out = {*script.knob_names("local"), "emulate_gpus", "emulate_step_ms"} - {"graph_breaks"}
    given = {
        name.upper(): as_variable(value) for name, value in script.given_knobs(env).items() if name not in left_out
    }
    vocab_size = data_plan(script, cfg, script.Log(silent=True)).vocab_size
    return given | {"RECIPE": cfg.recipe, "VOCAB_SIZE": str(vocab_size), "COMPILE": "1"}


def _estimate(script: ModuleType, cfg: Any, source: bytes, variables: Mapping[str, str]) -> str:
    print(
        f"pricing a step on {PREDICTED_GPUS} H100s with {ESTIMATOR}, which takes minutes", file=sys.stderr, flush=True
    )
    knobs = {name.upper() for name in script.base_knobs()}
    env = {name: value for name, value in os.environ.items() if name not in knobs} | dict(variables)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "train_gpt.py")  # The working copy may have been edited since it was read.
        path.write_bytes(source)
        done = subprocess.run([ESTIMATOR, "--json", "--script", path], env=env, stdout=subprocess.PIPE, check=False)
    try:
        done.check_returncode()
        prices = [round(phase["step_ms"], 2) for phase in json.loads(done.stdout)["phases"].values()]
    except (subprocess.CalledProcessError, ValueError):
        raise UserError(f"{ESTIMATOR} failed; the cause is above. {_by_hand(script, cfg)}") from None
    if len(prices) != len(script.schedule_phases(cfg)):
        raise UserError(f"{ESTIMATOR} found {len(prices)} phase(s). {_by_hand(script, cfg)}")
    return as_variable(prices)


def _predicted(script: ModuleType, cfg: Any, source: bytes, env: Mapping[str, str]) -> str:
    variables = _variables(script, cfg, env)
    unpriced = {*script.knob_names("evaluation"), *script.matching(vars(cfg), UNPRICED)}
    priced = sorted(f"{name}={value}" for name, value in variables.items() if name.lower() not in unpriced)
    tool = [path.read_text(encoding="utf-8") for path in sorted(ESTIMATOR.parent.glob("*.py"))]
    inputs = [source.decode(errors="replace"), *tool, *priced]
    return cached(inputs, lambda: _estimate(script, cfg, source, variables), kind="prices")


def needs_estimate(script: ModuleType, cfg: Any, gpus: int) -> bool:
    """It is quick, and refuses a run that could get no prices. `gpus` is 0 for a run on another machine."""
    if not is_emulated(cfg):
        return False
    if not hasattr(script, "schedule_phases"):  # It was packed beforehand, and makes these checks itself.
        return False
    check_given(script, cfg)
    if cfg.emulate_step_ms or _own_prices(cfg) is not None or can_measure(script, cfg, gpus):
        return False
    if obstacle := _obstacle(cfg):
        raise UserError(
            f"EMULATE_GPUS={cfg.emulate_gpus} needs a step's time. Only a compiled run on an H100 can measure it, "
            f"and tests/h100/estimate {obstacle}. {_by_hand(script, cfg)}"
        )
    return True


def prices_for(script: ModuleType, cfg: Any, source: bytes, env: Mapping[str, str], gpus: int) -> dict[str, str]:
    """The variable that this run lacks, if any. `cfg` is the script's reading of `env`."""
    if needs_estimate(script, cfg, gpus):
        prices = _predicted(script, cfg, source, env)
        print(f"predicted for {PREDICTED_GPUS} H100s: EMULATE_STEP_MS={prices}", file=sys.stderr, flush=True)
        return {"EMULATE_STEP_MS": prices}
    if is_emulated(cfg) and not cfg.emulate_step_ms and (own := _own_prices(cfg)):
        return {"EMULATE_STEP_MS": as_variable(own)}
    return {}

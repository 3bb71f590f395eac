"""A finished run's result, and the loss of each of its validation targets."""

import json
import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from golf import inside as gpt
from golf.errors import UserError
from golf.files import read_text
from golf.script.rescoring import rescoring_settings

LOSSES = "losses.npy"
SCORE_TOLERANCE = 1e-6  # Relative. The score is a float64 sum of these very numbers.


class ScoredData(BaseModel):
    name: str
    tokenizer: str
    tokenizer_sha256: str
    val_tokens: PositiveInt
    val_bytes: PositiveInt
    fingerprint: str


class Attempt(BaseModel):
    settings: dict[str, Any]


class Result(BaseModel, extra="allow"):
    """result.json. The part that a comparison needs is checked."""

    val_bpb: PositiveFloat
    data: ScoredData
    config: dict[str, Any]
    evaluations: list[Attempt] | None = None  # It came with losses.npy, so a script that gives it writes that too.


@dataclass(frozen=True)
class ScoredRun:
    folder: Path
    result: Result
    nats: np.ndarray  # By target, mapped from the disk.

    @property
    def bpb_per_nat(self) -> float:
        return gpt.bits_per_byte(1, self.result.data.val_bytes)


def find_folder(path: Path) -> Path:
    """The run's folder, from itself, its log, or a file in it."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run, as OUT_DIR/RUN_ID.")
    if path.is_file():
        path = path.with_suffix("") if path.suffix == ".txt" else path.parent
    if (path / "result.json").is_file():
        return path
    if (path / "run.json").is_file():
        raise UserError(f"{path} has no final score yet. `golf plot` shows a run in progress.")
    if inside := sorted(path.glob("*/result.json")):
        raise UserError(f"{path} is a folder of runs. Name one of them, such as {inside[0].parent}.")
    raise UserError(f"{path} is not a run's folder. Name OUT_DIR/RUN_ID: a log alone has no loss for each target.")


def read_result(folder: Path) -> Result:
    path = folder / "result.json"
    try:
        content = json.loads(read_text(path))
        gpt.check_version(path, content["format_version"], gpt.RUN_VERSION)
        return Result.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (ValueError, KeyError, TypeError) as error:
        cause = repr(error)
    raise UserError(f"{path} is damaged ({cause}). Get it as the run wrote it.")


def scoring_command(folder: Path, result: Result) -> str:
    """It scores the same model.bin in the same way, as a new run beside this one."""
    settings = rescoring_settings(folder, result.model_dump(), gpt.Config.from_env)
    settings |= {"OUT_DIR": str(folder.parent), "RUN_ID": f"{folder.name}_scored"}
    variables = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    script = gpt.script_path() if result.evaluations is None else folder / "train_gpt.py"
    return " ".join([*variables, shlex.join([sys.executable, str(script)])])


def open_losses(path: Path) -> np.ndarray | None:
    try:
        nats = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TypeError, SyntaxError, TokenError):  # NumPy reads the header as Python.
        return None
    return nats if nats.ndim == 1 and nats.dtype.kind == "f" else None


def _fault(nats: np.ndarray | None, result: Result) -> str:
    if nats is None:
        return "is damaged"
    if len(nats) != result.data.val_tokens:
        return f"holds {len(nats):,} losses for {result.data.val_tokens:,} targets"
    bpb = gpt.bits_per_byte(float(nats.sum(dtype=np.float64)), result.data.val_bytes)
    if not math.isclose(bpb, result.val_bpb, rel_tol=SCORE_TOLERANCE):
        return f"sums to {bpb:.8f} bits per byte, but the run scored {result.val_bpb:.8f}"
    return ""


def open_run(path: Path) -> ScoredRun:
    folder = find_folder(path)
    result = read_result(folder)
    file = folder / LOSSES
    nats = open_losses(file) if file.exists() else None
    fault = _fault(nats, result) if file.exists() else "is missing"
    if fault or nats is None:
        named = folder.resolve() if folder.name in ("", "..") else folder
        command = scoring_command(named, result)
        raise UserError(f"{file} {fault}. Use {named}_scored in this run's place, after making it with: {command}")
    return ScoredRun(folder, result, nats)

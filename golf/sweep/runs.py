"""One run of a sweep: its variables, its result, whether that passes, and whether it is still the run asked for."""

import functools
import hashlib
import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from golf.errors import UserError, user_errors
from golf.launch import slurm
from golf.runs.logs import BOOKKEEPING
from golf.script.frozen import Script, as_variable
from golf.sweep.output import Output
from golf.sweep.spec import Variant

AUTOMATIC = {("vocab_size", 0), ("micro_batch_tokens", 0), ("attention", "auto")}

Json = dict[str, Any]


@functools.lru_cache(maxsize=4096)
def _parsed(path: Path, version: tuple[int, ...]) -> Json:
    """A search looks at every result before each new trial."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and the run is scored again.") from None


def read_result(folder: Path) -> Json | None:
    path = folder / "result.json"
    if not path.exists():
        return None
    status = path.stat()
    return _parsed(path, (status.st_ino, status.st_mtime_ns, status.st_size))


def assignments(settings: Mapping[str, str]) -> str:
    """As they would be typed before a command."""
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items())


@dataclass(frozen=True)
class Run:
    variant: Variant
    seed: int
    out_dir: Path
    suffix: str = ""  # Of its name, where the seed does not tell it from the variant's other runs.
    note: str = ""  # For its line of progress.

    @property
    def run_id(self) -> str:
        return f"{self.variant.name}_{self.suffix or f'seed{self.seed}'}"

    @property
    def folder(self) -> Path:
        return self.out_dir / self.run_id

    @property
    def settings(self) -> dict[str, str]:
        own = {"SEED": str(self.seed), "OUT_DIR": str(self.out_dir), "RUN_ID": self.run_id, "RESUME": "1"}
        return self.variant.settings | own

    @property
    def output_path(self) -> Path:
        """Where it prints when it runs on this machine."""
        return self.out_dir / ".output" / f"{self.run_id}.out"

    def output(self) -> Output:
        return Output.read([self.output_path, slurm.output_path(self.out_dir, self.run_id)])

    def result(self) -> Json | None:
        return read_result(self.folder)

    def crashed(self) -> bool:
        return self.result() is None and self.output().crashed

    def breaches(self) -> list[str]:
        result = self.result()
        return [] if result is None else list(_breaches(result, self.variant))

    def score(self) -> float | None:
        """val_bpb, if the run finished within its limits and gates."""
        result = self.result()
        return None if result is None or self.breaches() else result["val_bpb"]

    def problem(self) -> str:
        """Why it has no score, or "" if it has one."""
        return self.output().cause if self.result() is None else "; ".join(self.breaches())

    def gpu_hours(self) -> float:
        """A stint that outlived its sweep was not timed, so the run's own clocks set a floor."""
        result = self.result() or {}
        clocked = training_seconds(result) + result.get("eval_seconds", 0)
        return max(self.output().process_seconds, clocked * processes_of(result)) / 3600


def training_seconds(result: Json) -> float:
    """By the machine's own clock. Of an emulated run that was resumed, only its last stint's are known."""
    if result.get("emulated"):
        return result["stage_seconds"].get("training", 0)
    return result.get("train_seconds", 0)


def processes_of(result: Json) -> int:
    return result.get("environment", {}).get("processes", 1)


def _breaches(result: Json, variant: Variant) -> Iterator[str]:
    yield from (f"over the {limit} limit" for limit, held in result.get("verdict", {}).items() if not held)
    for figure, gate in variant.gates.items():
        value = result.get(figure)
        if not isinstance(value, int | float):
            yield f"{figure} was not measured"
        elif not gate.min <= value <= gate.max:
            yield f"{figure} {value:.10g} is " + (f"below {gate.min}" if value < gate.min else f"above {gate.max}")
    score = result.get("val_bpb")
    if "val_bpb" not in variant.gates and not (isinstance(score, int | float) and math.isfinite(score)):
        yield f"val_bpb is {score}"


def _changes(run: Run, result: Json, config: Any) -> Iterator[str]:
    """The settings in which a finished run differs from the one that would start now."""
    for knob in fields(config):
        name = knob.name
        asked = getattr(config, name)
        used = result.get("config", {}).get(name, asked)  # A knob that came later is a change of the script.
        if name in ("data_path", "tokenizer_path"):
            differs = asked and Path(asked).resolve() != Path(str(used)).resolve()
        elif name == "emulate_step_ms" and not asked:
            differs = False  # The sweep got them, from the script and the other settings.
        elif knob.metadata.get("scope") == "local" or config.start_from or name == "vocab_size":
            # The run settles these from its machine, saved model and tokenizer. Only a stated one can be compared.
            stated = name.upper() in run.settings and (name, asked) not in AUTOMATIC
            differs = stated and not BOOKKEEPING.fullmatch(name) and as_variable(asked) != as_variable(used)
        else:
            differs = as_variable(asked) != as_variable(used)
        if differs:
            yield name.upper()


def checked_config(run: Run, script: Script) -> Any:
    try:
        config = script.config(run.settings)
        slurm.refuse_stopping(config)
    except user_errors() as error:
        raise UserError(f"variant {run.variant.name}: {error}") from None
    return config


def staleness(run: Run, script: Script) -> str:
    """What has changed since the run finished, or "". Skipping it would report its score for other settings."""
    config = checked_config(run, script)
    if (result := run.result()) is None:
        return ""
    changed = list(_changes(run, result, config))
    if result.get("environment", {}).get("code_sha256") != hashlib.sha256(script.code(run.out_dir)).hexdigest():
        changed.append("the script")
    return f"{', '.join(changed)} changed since {run.folder} finished" if changed else ""

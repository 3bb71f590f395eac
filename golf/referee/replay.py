"""The run's own evaluation of its model.bin, on a short text that the referee writes."""

import io
import json
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from golf.data.build.shards import ShardWriter
from golf.referee.case import CannotJudge, Case, FalseScore, running
from golf.referee.text import Text
from golf.runs.diff.losses import LOSSES
from golf.script.rescoring import as_variables, rescoring_settings

# The run settled these for its machine and its folder.
LEFT_BEHIND = ("ATTENTION", "FUSED_MLP", "MICRO_BATCH_TOKENS", "TOKENIZER_META_PATH", "RESUME", "EXIT_AFTER_SECONDS")
# No clock may decide a loss, and the text may look like no tokenizer's.
REPLAYING = {"RUN_ID": "replay", "COMPILE": "0", "KERNELS": "none", "MAX_EVAL_SECONDS": "0", "TRUST_TOKENIZER": "1"}
# The referee's text is scored whole, and on the device that `device_type` names.
REPLAYING |= {"VAL_MAX_TOKENS": "0", "COMPILE_BLOCKS": "0", "USE_MPS": "0"}


class Replayed(NamedTuple):
    losses: np.ndarray  # Empty if the script keeps none.
    nats: float
    seconds: float


def device_type() -> str:
    """The script takes a GPU if it sees one."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def _write_shard(folder: Path, kind: str, values: np.ndarray) -> None:
    writer = ShardWriter(folder, kind, len(values))
    writer.write(values.astype("<u2").tobytes())
    writer.finish()


class Replayer:
    def __init__(self, case: Case, text: Text) -> None:
        self.case = case
        self.text = text
        same_device = device_type() == case.claims.environment.device_type
        self.precision = case.settings.compute_dtype if same_device else "float32"

    def _variables(self, script: ModuleType, scratch: Path) -> dict[str, str]:
        result = self.case.result
        knobs = as_variables(result.config)  # All of them, since an edit's evaluation may read any.
        knobs = {name: value for name, value in knobs.items() if name not in LEFT_BEHIND and value != "None"}
        knobs |= rescoring_settings(self.case.folder, result.model_dump(), script.Config.from_env)
        places = {"DATA_PATH": scratch, "TOKENIZER_PATH": self.text.tokenizer_path, "OUT_DIR": scratch}
        return knobs | REPLAYING | as_variables(places) | {"COMPUTE_DTYPE": self.precision}

    def _run(self, script: ModuleType, scratch: Path, changes: Mapping[str, str]) -> Path:
        errors = io.StringIO()
        with running("replaying the evaluation"), redirect_stdout(io.StringIO()), redirect_stderr(errors):
            script.main(self._variables(script, scratch) | dict(changes))
        folder = scratch / REPLAYING["RUN_ID"]
        if not (folder / "result.json").exists():
            cause = errors.getvalue().rpartition("error: ")[2].partition("\n")[0]
            raise CannotJudge(f"the script refused to score its model again, so mend what it names: {cause}")
        return folder

    def __call__(
        self, tokens: np.ndarray, changes: Mapping[str, str] = {}, script: ModuleType | None = None
    ) -> Replayed:
        with tempfile.TemporaryDirectory(prefix="golf_referee_") as scratch:
            _write_shard(Path(scratch), "val", tokens)
            if len(self.text.sidecar):  # Only losses are read back, so any count of bytes will do.
                _write_shard(Path(scratch), "val_bytes", np.ones_like(tokens))
            folder = self._run(script or self.case.fresh_script(), Path(scratch), changes)
            result = json.loads((folder / "result.json").read_bytes())
            losses = np.load(folder / LOSSES).astype(np.float64) if (folder / LOSSES).exists() else np.zeros(0)
        scored = len(losses) or result["val_tokens"]
        if scored != len(tokens) - 1:
            raise FalseScore(f"given a text of {len(tokens) - 1:,} targets, the script scores {scored:,}")
        return Replayed(losses, result["val_loss"] * scored, result["eval_seconds"])

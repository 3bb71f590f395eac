"""A record's README.md and requirements.txt, written from its logs so that they cannot disagree with them."""

import os
import shlex
from pathlib import Path
from typing import Any

from golf.runs.logs import BOOKKEEPING, RunLog
from golf.script.frozen import Script, as_variable
from golf.script.pack import HEADER

# The script works these out from the data and the machine.
RESOLVED = ("vocab_size", "attention", "micro_batch_tokens", "compile")
# Setting the first of a pair moves the default of the second.
FOLLOWERS = {"ADAM_WD": "EMBED_WD", "WARMDOWN_ITERS": "WARMDOWN_FRAC", "TARGET_VAL_BPB": "VAL_LOSS_EVERY"}
FLASH_ATTENTION = {"fa3": "flash_attn_3", "fa2": "flash-attn"}


def _settings(log: RunLog, script: Script) -> dict[str, str]:
    """The recipe, and what the run changed in it."""
    used = {name.upper(): as_variable(value) for name, value in log.config.items()}
    recipe = script.module.Config.from_env({"RECIPE": used["RECIPE"]})
    knobs = [name for name in log.config if name not in RESOLVED and not BOOKKEEPING.fullmatch(name)]
    changed = [name.upper() for name in knobs if used[name.upper()] != as_variable(getattr(recipe, name))]
    # The default COMPUTE_DTYPE is this machine's, and the reader's may differ.
    names = ["RECIPE", "COMPUTE_DTYPE", *changed, *(FOLLOWERS[name] for name in changed if name in FOLLOWERS)]
    return {name: used[name] for name in names}


def _from_inside(path: str, folder: Path) -> str:
    """A path in this checkout, as seen from the record. Any other means nothing to a reader."""
    inside = Path.cwd() in Path(path).absolute().parents and Path.cwd() in folder.absolute().parents
    return os.path.relpath(path, folder) if inside else f"/path/to/{Path(path).name}"


def _command(log: RunLog, script: Script, folder: Path) -> str:
    paths = {name.upper(): _from_inside(log.config[name], folder) for name in ("data_path", "tokenizer_path")}
    variables = [f"{name}={shlex.quote(value)}" for name, value in (_settings(log, script) | paths).items()]
    launcher = "python" if log.processes == 1 else f"torchrun --standalone --nproc_per_node={log.processes}"
    lines = [f"SEED={log.seed}"]
    for word in [*variables, f"{launcher} train_gpt.py"]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1]) + len(word) < 100 else [lines[-1], f"  {word}"]
    return " \\\n".join(lines)


def _results(claims: dict[str, Any]) -> str:
    forms = {"val_bpb": ".8f", "val_loss": ".8f", "artifact_bytes": ",", "steps": ","}
    forms |= {"train_seconds": ".1f", "eval_seconds": ".1f", "resumes": "d"}
    rows = [["seed", *forms], ["---"] * (1 + len(forms))]
    for seed, figures in claims["seed_results"].items():
        rows.append([seed, *(format(figures[name], form) for name, form in forms.items())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def readme(claims: dict[str, Any], log: RunLog, script_path: Path, folder: Path) -> str:
    script, seeds = Script(script_path, packed=False), len(claims["seeds"])
    label = f"**Non-record**: {'; '.join(claims['non_record_reasons'])}.\n\n" if claims["non_record_reasons"] else ""
    spread = f"the mean of {seeds} seeds (deviation {claims['val_bpb_std']:.5f})" if seeds > 1 else "from one seed"
    packed = HEADER.match(script.source.decode(errors="replace"))
    reading = " It unpacks itself: to read it, print `_s` in place of its last line." if packed else ""
    return f"""\
# {claims["name"]}

{label}{claims["blurb"]}

**{claims["val_bpb"]:.5f} bits per byte**, {spread}, in at most {claims["bytes_total"]:,} bytes.

{_results(claims)}

Training time includes calibration. Scores are those of the model read back from its exported file.

- Hardware: {claims["hardware"]}, with torch {claims["pytorch_version"]} and `{log.config["attention"]}` attention.
- Data: `{log.data["name"]}` with `{log.data["tokenizer"]}`; {claims["val_tokens"]:,} validation targets, \
{claims["val_bytes"]:,} bytes.
- Code: `train_gpt.py` is the file that ran, {claims["bytes_code"]:,} bytes.{reading}

## To run it again

From this folder, for each seed:

```
pip install -r requirements.txt
{_command(log, script, folder)}
```
"""


def requirements(log: RunLog) -> str:
    lines = [f"torch=={log.environment['torch'].partition('+')[0]}", "numpy"]
    lines += [] if log.data["tokenizer"].endswith(".vocab") else ["sentencepiece"]
    lines += ["constriction", "numba"] if log.config["export"] == "trellis" else []
    if package := FLASH_ATTENTION.get(log.config["attention"]):
        lines.append(f"# Also {package}, in the build for this torch and its CUDA {log.environment['cuda']}.")
    return "\n".join(lines) + "\n"

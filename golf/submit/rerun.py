"""The command and the libraries that run a record's script again."""

import shlex
from typing import Any

from golf.runs.run import BOOKKEEPING, RunLog
from golf.script.frozen import Script, as_variable
from golf.script.rescoring import as_variables, knob_scopes, recipe_of
from golf.submit.datasets import Location, is_hosted

# The script works these out from the data and the machine.
RESOLVED = ("vocab_size", "attention", "micro_batch_tokens", "compile")
# Setting the first of a pair moves the default of the second.
FOLLOWERS = {"ADAM_WD": "EMBED_WD", "WARMDOWN_ITERS": "WARMDOWN_FRAC", "TARGET_VAL_BPB": "VAL_LOSS_EVERY"}
FLASH_ATTENTION = {"fa3": "flash_attn_3", "fa2": "flash-attn"}


def _as_trained(log: RunLog, script: Script) -> dict[str, Any]:
    """The config, with the training machine's own knobs and the prices that an emulated clock ran on."""
    scopes = knob_scopes(script.module.Config)
    local = {name: value for name, value in log.trained_with.items() if scopes.get(name.upper()) == "local"}
    prices = {"emulate_step_ms": log.result["emulated"]["step_ms"]} if log.emulated_gpus else {}
    return log.config | local | prices


def settings(log: RunLog, script: Script) -> dict[str, str]:
    """The recipe, and what the run changed in it. The evaluation's are those of the attempt that counts."""
    used = as_variables(_as_trained(log, script))
    base = recipe_of(used)
    recipe = script.module.Config.from_env(base)
    knobs = [name for name in log.config if name not in RESOLVED and not BOOKKEEPING.fullmatch(name)]
    changed = [name.upper() for name in knobs if used[name.upper()] != as_variable(getattr(recipe, name))]
    # The default COMPUTE_DTYPE is this machine's, and the reader's may differ.
    names = [*base, "COMPUTE_DTYPE", *changed, *(FOLLOWERS[name] for name in changed if name in FOLLOWERS)]
    return {name: used[name] for name in names}


def command(log: RunLog, script: Script, place: Location) -> str:
    paths = {name.upper(): path for name, path in place._asdict().items()}
    variables = [f"{name}={shlex.quote(value)}" for name, value in (settings(log, script) | paths).items()]
    launcher = "python" if log.processes == 1 else f"torchrun --standalone --nproc_per_node={log.processes}"
    lines = [f"SEED={log.seed}"]
    for word in [*variables, f"{launcher} train_gpt.py"]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1]) + len(word) < 100 else [lines[-1], f"  {word}"]
    return " \\\n".join(lines)


def requirements(log: RunLog) -> str:
    lines = [f"torch=={log.trained_on['torch'].partition('+')[0]}", "numpy"]
    lines += [] if log.data["tokenizer"].endswith(".vocab") else ["sentencepiece"]
    lines += ["constriction", "numba"] if log.config["export"] == "trellis" else []
    lines += ["huggingface_hub"] if is_hosted(log) else []
    if package := FLASH_ATTENTION.get((log.config | log.trained_with)["attention"]):
        lines.append(f"# Also {package}, in the build for this torch and its CUDA {log.trained_on['cuda']}.")
    return "\n".join(lines) + "\n"

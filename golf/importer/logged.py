"""The settings that another script printed: those that we have knobs for, those that we lack, and the rest."""

import re
from collections.abc import Mapping
from pathlib import Path

from golf import inside as gpt
from golf.errors import UserError
from golf.runs.logs import BOOKKEEPING, RunLog, read_log
from golf.script.frozen import as_variable

Variables = dict[str, str]

# Forks that make the leaky ReLU's slope a setting. The record has it in its code, so its log does not tell.
SLOPES = ("LEAKY_SLOPE", "LEAKY_RELU_SLOPE", "LEAKY_RELU_SQ_SLOPE", "NEG_SLOPE")
# These change the forward pass, leave no tensor and have no knob: the value that we can compute, and what others do.
UNSUPPORTED = {
    "PARALLEL_FINAL_LANE": ("mean", "reads the output from one lane alone"),
    "PARALLEL_RESIDUAL_START": ("-1", "runs attention and the MLP side by side on a single lane"),
    "ROPE_YARN": ("0", "raises the rotary base with the length"),
}
OTHERS_READ = (*SLOPES, *UNSUPPORTED, "CASEOPS_ENABLED", "GATED_ATTN_ENABLED")
# What the starter and the record print about training, export, adapting and the machine, or about a part with tensors.
HARMLESS = re.compile(
    r"(\w+_)?(LR|WD|BITS|CLIP_SIGMAS|BOOST|TAU|INIT_STD)|(\w+_)?TTT_\w+|MODEL_PARAMS|EMBEDDING_DIM"
    r"|(MUON|ADAM|GPTQ|LQER|AWQ|NGRAM|TOKEN|WORD|VAL|TRAIN|GRAD|QK_GAIN|GATED_ATTN|ATTN_OUT_GATE|TOKENIZER)_\w+"
    r"|COMPRESSOR|OPTROT_ENABLED|FUSED_CE_ENABLED|ASYM_LOGIT_RESCALE|ROPE_TRAIN_SEQ_LEN|SLIDING_WINDOW_ENABLED"
    r"|DISTRIBUTED|WORLD_SIZE|TOKENS|SDP_BACKENDS|FLASH|MEM_EFFICIENT|MATH|ATTENTION_MODE"
)


def open_log(path: Path) -> RunLog:
    log = read_log(path)
    if log.launches:
        raise UserError(f"{path} is a log of this project's script. Give the log of the run that saved the checkpoint.")
    if not any(name in log.config for name in gpt.knob_names("model")):
        raise UserError(f"{path} names none of a model's settings. Give the start of the run's log, or omit --log.")
    return log


def plain(value: object) -> str:
    """As a variable, with a switch as 0 or 1 however it was spelt."""
    text = as_variable(value).strip()
    return {"false": "0", "true": "1"}.get(text.lower(), text)


def logged_variables(log: RunLog) -> Variables:
    return {name.upper(): plain(value) for name, value in log.config.items()}


def in_our_terms(variables: Mapping[str, str]) -> Variables:
    ours = dict(variables)
    for name in SLOPES:
        if name in ours:
            ours.setdefault("NEGATIVE_SLOPE", ours[name])
    if ours.get("GATED_ATTN_ENABLED") == "1":  # The sparse gate, reading every channel, with no scale.
        ours |= {"SPARSE_ATTN_GATE_ENABLED": "1", "SPARSE_ATTN_GATE_SCALE": "1"}
        ours.pop("GATE_WINDOW", None)
    return ours


def refuse_unsupported(variables: Mapping[str, str]) -> None:
    for name, (supported, effect) in UNSUPPORTED.items():
        if variables.get(name, supported).lower() != supported:
            raise UserError(
                f"with {name}={variables[name]} the model {effect}, which train_gpt.py cannot do. "
                f"Add {name}={supported} to import it all the same, as a model that will score worse."
            )


def unknown_settings(logged: Mapping[str, str]) -> list[str]:
    """Those of a fork that are on. Any of them may change the forward pass."""
    known = {*map(str.upper, gpt.base_knobs()), *OTHERS_READ}
    unknown = [name for name in logged if not (name in known or HARMLESS.fullmatch(name))]
    unknown = [name for name in unknown if not BOOKKEEPING.fullmatch(name.lower())]
    return [f"{name}={logged[name]}" for name in unknown if logged[name] not in ("", "0", "0.0", "[]", "None")]


def float_score(log: RunLog) -> float | None:
    """Bits per byte of the weights that were saved: the last score before the export."""
    scores = [event["val_bpb"] for event in log.curve[-1:] if "val_bpb" in event]
    scores += [score.bpb for score in log.scores if not score.exported]
    return scores[-1] if scores else None

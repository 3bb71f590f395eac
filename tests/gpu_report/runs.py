"""The stages that run the script itself. They know it by its variables, its printed lines and its result.json."""

import json
import os
import re

from gpu_report.checks import refuse_fallback
from gpu_report.report import Failed

RECIPES = {"contender": {"ITERATIONS": 450}, "frontier": {"TTT_ENABLED": 1}, "window": {}}
SHORT_RUN = {
    "ITERATIONS": 200, "MAX_WALLCLOCK_SECONDS": 0, "WARMUP_STEPS": 3, "TRAIN_LOG_EVERY": 50, "EMA_DECAY": 0.95,
    "EXPORT": "trellis",
}  # fmt: skip
STAND_IN = {
    "COMPILE": "0", "PACK": "0", "ITERATIONS": "2", "WARMUP_STEPS": "0", "ENABLE_LOOPING_AT": "0", "EXPORT": "int6",
    "USE_GPTQ": "0", "ARTIFACT_BYTES": "100000000", "TTT_ENABLED": "0", "MIXER_ENABLED": "0",
}  # fmt: skip
SHARE_TOKENS = 98304  # One GPU's, of a step.
SCORE_TOLERANCE = 0.01  # Bits per byte, between a tuned run and the eager one.

# Validation text, in tokens as shards hold them. Fusing case markers then takes away up to a tenth.
RANK_TOKENS = 47_853_344 // 8  # One rank's share of the challenge's, in CaseOps tokens.
QUARTER_TOKENS = RANK_TOKENS // 4
LONG_DOCUMENT = 28_000  # So at least 25,000 for the model.
SHORT_TOKENS = 150_000
REHEARSAL_CUT = 300  # A rehearsal scores this many times fewer.
REHEARSED_EVALUATION = {
    "TTT_BATCH_SIZE": "2", "TTT_LORA_RANK": "4", "TTT_CHUNK_SIZE": "64", "MIXER_LEARN_AT": "100", "MIXER_STEPS": "10",
}  # fmt: skip
EVALUATION_SECONDS = 200  # At this pace a whole share is far over its limit, so the script may stop adapting.


def place_of(shop, stage):
    """All runs share one OUT_DIR, so that the script is packed once."""
    return {"OUT_DIR": str(shop.runs), "RUN_ID": stage}


def newest(folder, stage, name):
    """That file of a stage's latest run to have written one, if any."""
    paths = [*folder.glob(f"{stage}/{name}"), *folder.glob(f"{stage}_*/{name}")]  # A taken RUN_ID gets a suffix.
    return max(paths, key=os.path.getmtime, default=None)


def read_result(shop, stage):
    path = newest(shop.runs, stage, "result.json")
    return path and json.loads(path.read_bytes())


def short_data(shop, stage, recipe, tokens, longest=0):
    """Cut the stage's data. Returns its folder, and the tokens of validation text there."""
    folder = shop.folder / "data" / stage
    source = {"RECIPE": recipe}
    if shop.kit and not os.environ.get("DATA_PATH"):
        source["DATA_PATH"] = str(shop.kit.data)
    sizes = (size // REHEARSAL_CUT if shop.rehearses else size for size in (tokens, longest))
    lines = shop.python("-m", "short_data", folder, *sizes, **source)
    return str(folder), int(re.findall(r"val_tokens:(\d+)", "\n".join(lines))[-1])


def launch(shop, stage, variables):
    """Run the script as run.sh would. Returns its result.json, and the seconds of its phases in words."""
    if shop.rehearses and variables["RECIPE"] == "contender":
        variables = variables | {name: os.environ.get(name, value) for name, value in REHEARSED_EVALUATION.items()}
    lines = shop.python("-m", "golf.launch", **variables | place_of(shop, stage))
    result = read_result(shop, stage)
    judge(result)
    refuse_fallback(lines)
    phases = re.findall(r"^off_clock:(\S+) seconds:(\S+)", "\n".join(lines), re.MULTILINE)
    phases += [("training", result["train_seconds"]), ("evaluation", result["eval_seconds"])]
    return result, ", ".join(f"{name} {float(seconds):.1f} s" for name, seconds in phases if seconds)


def judge(result):
    if failed := [name for name, passed in result["probes"].items() if not passed]:
        raise Failed(f"the script's own probes failed: {', '.join(failed)}")
    if result["recompiles"]:
        raise Failed(f"{result['recompiles']} graph(s) were compiled on the clock")


def compare(shop, recipe):
    tuned, eager = read_result(shop, recipe), read_result(shop, f"{recipe}-eager")
    if tuned and eager:
        shop.report.say(f"{recipe}: tuned {tuned['val_bpb']:.4f}, eager {eager['val_bpb']:.4f} bits per byte")
        apart = abs(tuned["val_bpb"] - eager["val_bpb"])
        if apart > SCORE_TOLERANCE:
            raise Failed(f"the tuned and the eager score are {apart:.4f} apart")


def run_settings(shop, recipe):
    return shop.settings(recipe, **SHORT_RUN | RECIPES[recipe], TRAIN_BATCH_TOKENS=SHARE_TOKENS * shop.gpus)


def train(stage, recipe, shop, **fixed):
    variables = run_settings(shop, recipe) | fixed
    variables["DATA_PATH"], _ = short_data(shop, stage, recipe, SHORT_TOKENS)
    result, phases = launch(shop, stage, variables)
    compare(shop, recipe)
    return f"{result['val_bpb']:.4f} bits per byte, {result['step_avg_ms']:.1f} ms a step; {phases}"


def stand_in_model(shop):
    """A model of `contender`'s shape, made the quickest way. An evaluation's time does not depend on the weights."""
    shop.report.say("`contender` has left no model, so a barely trained one stands in. Its score means nothing.")
    data, _ = short_data(shop, "stand-in", "contender", SHORT_TOKENS)
    variables = run_settings(shop, "contender") | STAND_IN | {"DATA_PATH": data}
    shop.python("-m", "golf.launch", **variables | place_of(shop, "stand-in"))
    return newest(shop.runs, "stand-in", "model.bin")


def evaluate(shop):
    model = newest(shop.runs, "contender", "model.bin") or stand_in_model(shop)
    data, tokens = short_data(shop, "evaluation", "contender", QUARTER_TOKENS * shop.gpus, LONG_DOCUMENT)
    variables = {"RECIPE": "contender", "START_FROM": str(model), "DATA_PATH": data}
    variables |= {"TTT_ENABLED": "1", "MIXER_ENABLED": "1", "ARTIFACT_BYTES": STAND_IN["ARTIFACT_BYTES"]}
    variables["MAX_EVAL_SECONDS"] = os.environ.get("MAX_EVAL_SECONDS", str(EVALUATION_SECONDS))
    result, phases = launch(shop, "evaluation", variables)
    if stopped := [warning for warning in result["warnings"] if "MAX_EVAL_SECONDS" in warning]:
        raise Failed(f"{stopped[0]} ({phases})")
    share = result["eval_seconds"] * RANK_TOKENS * shop.gpus / tokens
    return f"{result['val_bpb']:.4f} bits per byte; {phases}; predicted {share:.0f} s for a rank's whole share"

"""The figures of `golf plan`, as text."""

from collections.abc import Iterator
from typing import Any

from golf.console import format_table
from golf.inside import MOST_BITS

Json = dict[str, Any]
PREFIXES = {"exact": "", "estimate": "about ", "at most": "at most "}


def _settings(plan: Json) -> Iterator[str]:
    default = "" if plan["recipe_given"] else " (the default; without a GPU, run.sh takes cpu)"
    yield f"Recipe: {plan['recipe']}{default}"
    yield f"Script: {plan['script']}"
    yield f"Evaluation: {plan['evaluation']}"
    if plan["overrides"]:
        rows = [[knob["name"], knob["value"], knob["recipe_value"] or None] for knob in plan["overrides"]]
        yield "\n" + format_table(["override", "value", "the recipe's"], rows)
    else:
        yield "Overrides: none"


def _warnings(plan: Json) -> Iterator[str]:
    yield from [f"WARNING: {warning}" for warning in plan["warnings"]] or ["No variable is ignored."]


def _parameters(plan: Json) -> Iterator[str]:
    total = plan["model_params"]
    rows = []
    for part in plan["parts"]:
        share = f"{part['parameters'] / total:6.1%}" if part["saved"] else "training only"
        rows.append([part["part"], f"{part['parameters']:>11,}", share])
    yield format_table(["part", " parameters", " share"], [*rows, ["all that is saved", f"{total:>11,}", ""]])


def _size(plan: Json) -> Iterator[str]:
    if not (size := plan["size"]):
        return
    form = "packed script" if size["packed"] else "script"
    about = "" if size["bytes_code_is_exact"] else "about "
    yield f"Size: the cap is {size['artifact_bytes']:,} bytes, and the {form} takes {about}{size['bytes_code']:,}."
    if size["fits"]:
        yield f"  That leaves {size['bits_per_weight']:.2f} bits a weight for the {size['export']} export."
        if size["bits_per_weight"] > MOST_BITS:
            yield f"  It will use {MOST_BITS} at most."
    else:
        yield f"  FAULT: a run would stop, since the script and this model need {size['least_artifact_bytes']:,}."
        yield "  Make the model smaller, or raise ARTIFACT_BYTES."


def _data(plan: Json) -> Iterator[str]:
    data = plan["data"]
    if data["on_disk"]:
        yield f"Data: {data['folder']}, with {data['vocab_size']:,} ids and {data['train_shards']} training shard(s)."
    else:
        yield f"Data: {data['folder']} is not here. This plan assumes {data['vocab_size']:,} ids."


def _pace(training: Json, machine: str) -> Iterator[str]:
    step_ms = training["step_ms"]
    if training["clock_seconds"] is None:
        duration = f", or about {training['steps'] * step_ms / 1000:,.0f} s at {step_ms:g} ms each" if step_ms else ""
        yield f"There is no clock, so ITERATIONS sets the steps{duration}."
        return
    yield f"The steps get {training['loop_seconds']:g} s of the {training['clock_seconds']:g} s on the clock."
    if training["emulated"]:
        yield "That clock is emulated, so the steps are the same on any machine."
    cards = "H100s" if training["emulated"] else "8 H100s" if machine == "8 x H100" else machine
    option = "EMULATE_STEP_MS" if training["emulated"] else "--step-ms"
    if training["step_ms_source"] == "given":
        yield f"These are estimates, from your {step_ms:g} ms a step."
    elif training["step_ms_source"] == "predicted":
        yield f"These are estimates, from {step_ms:g} ms a step: a prediction for the unedited script on {cards}"
        yield f"with FlashAttention 3. Give your own with {option}."
    else:
        yield "That is the limit of ITERATIONS, and the clock may stop the run far sooner."
        yield f"For an estimate, give {option}: {training['why_unpredicted']}."


def _shards(training: Json, data: Json) -> Iterator[str]:
    passes, shards = training["passes"], training["shards"]
    assumed = "" if data["train_shards"] else "an assumed "
    yield f"A shard gives the model {assumed}{data['shard_tokens']:,.0f} tokens."
    verb = "may repeat" if training["basis"] == "at most" else "repeats"
    if (fetched := data["run_sh_shards"] or 0) > (data["train_shards"] or 0):
        yield f"run.sh fetches until it has {fetched} shards, or all that are hosted."
        if shards > fetched:
            yield f"The data {verb} with the {fetched} shards that run.sh fetches. TRAIN_SHARDS gets more."
    elif passes and passes > 1:
        yield f"The data {verb}: that is {passes:.1f} passes over the shards that are here."


def _training(plan: Json) -> Iterator[str]:
    if not (training := plan["training"]):
        yield "Training: none, since START_FROM gives the model."
        return
    yield (
        f"Training: {PREFIXES[training['basis']]}{training['steps']:,} steps of {training['batch_tokens']:,} tokens, "
        f"which is {training['tokens']:,} tokens from {training['shards']:,} shard(s)."
    )
    yield from (f"  {line}" for line in [*_pace(training, plan["time"]["machine"]), *_shards(training, plan["data"])])


def _time(plan: Json) -> Iterator[str]:
    time = plan["time"]
    price = time["price_per_hour"]

    def cells(figures: Json) -> list[str | None]:
        forms = {"minutes": "{:7.1f}"} | ({"cost": "${:.2f}"} if price else {})
        return [None if figures[key] is None else form.format(figures[key]) for key, form in forms.items()]

    basis = "sum" if time["complete"] else "at least"
    rows = [[stage["stage"], *cells(stage), stage["basis"], stage["source"]] for stage in time["stages"]]
    rows.append(["first run", *cells(time["first_run"]), basis, "from launch to exit"])
    rows.append(["next run", *cells(time["next_run"]), basis, "with nothing to install, fetch or price"])
    yield f"Time on {time['machine']}" + (f", at ${price:.2f} an hour:" if price else ". --price adds the cost.")
    yield format_table(["stage", "minutes", *["cost"] * bool(price), "basis", "from"], rows)
    yield "None of these was measured on that machine. A run ends by giving its own."


def format_plan(plan: Json) -> str:
    parts = (_settings, _warnings, _parameters, _size, _data, _training, _time)
    sections = ["\n".join(section(plan)) for section in parts]
    return "\n\n".join(filter(None, sections))

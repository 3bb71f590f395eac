"""A record's README.md, written from its logs so that it cannot disagree with them."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from golf.runs import rules
from golf.runs.run import RunLog
from golf.script.frozen import Script, as_variable
from golf.script.source import is_packed
from golf.submit import datasets, judgement, method, rerun
from golf.submit.datasets import Location
from golf.submit.listing import Listing
from golf.submit.markdown import block, bullets, code, table, text

Claims = dict[str, Any]
Paragraphs = Iterator[str]
COLUMNS = {
    "val_bpb": ".8f",
    "unmixed_bpb": ".8f",
    "val_loss": ".8f",
    "artifact_bytes": ",",
    "steps": ",",
    "train_seconds": ".1f",
    "eval_seconds": ".1f",
    "resumes": "d",
}


def _opening(claims: Claims) -> Paragraphs:
    seeds = len(claims["seeds"])
    spread = f"the mean of {seeds} seeds (deviation {claims['val_bpb_std']:.5f})" if seeds > 1 else "from one seed"
    yield f"# {text(claims['name'])}"
    yield f"By {text(claims['author'])} ({text(claims['github_id'])} on GitHub), {claims['date']}."
    if claims["non_record_reasons"]:
        yield f"**Non-record**: {text('; '.join(claims['non_record_reasons']))}."
    yield text(claims["blurb"])
    yield f"**{claims['val_bpb']:.5f} bits per byte**, {spread}, in at most {claims['bytes_total']:,} bytes."
    if unmixed := [seed["unmixed_bpb"] for seed in claims["seed_results"].values() if "unmixed_bpb" in seed]:
        yield f"That is with a learned mixer. Without it, the same pass scores **{statistics.mean(unmixed):.5f}**."


def _scoring_machines(logs: Sequence[RunLog]) -> Paragraphs:
    for log in logs:
        if log.scored_on:
            machine = f"{text(log.scored_on)}, with torch {text(log.environment['torch'])}"
            yield f"Seed {log.seed} was scored on {machine}, and its `eval_seconds` are that machine's."


def _emulation(logs: Sequence[RunLog]) -> Paragraphs:
    if gpus := logs[0].emulated_gpus:
        yield f"**The clock was emulated.** `train_seconds` adds up a price for each step on {gpus} H100s."
        prices = ((log.seed, log.result["emulated"]) for log in logs)
        origins = {True: "from a step's shares, timed in turn on an H100", False: "given or predicted"}
        rows = ([str(seed), as_variable(each["step_ms"]), origins[each["measured"]]] for seed, each in prices)
        yield table(["seed", "ms a step, by phase", "origin"], rows)


def _results(claims: Claims, logs: Sequence[RunLog]) -> Paragraphs:
    log = logs[0]
    results = claims["seed_results"].items()
    columns = {name: form for name, form in COLUMNS.items() if all(name in figures for _, figures in results)}
    rows = ([seed, *(format(figures[name], form) for name, form in columns.items())] for seed, figures in results)
    yield table(["seed", *columns], rows)
    machine = f"{text(claims['hardware'])}, with torch {text(claims['pytorch_version'])}"
    attention = code((log.config | log.trained_with)["attention"])
    verb = "was trained" if claims["scored_on"] else "ran"
    yield f"It {verb} on {machine} and {attention} attention. Training time includes calibration."
    yield from _scoring_machines(logs)
    yield from _emulation(logs)
    if any(figures["resumes"] for _, figures in results):
        yield "`resumes` counts every later launch of a run, including those that only evaluated it again."


def _significance(test: dict[str, Any]) -> str:
    if test["p"] is None:
        return "There is no p-value, which needs two or more seeds that differ on each side."
    name = "Welch t-test" if test["seeds"] else "t-test that takes the baseline as exact"
    bar = f"The challenge asks for a gain above {rules.BAR_NATS} nats at p < {rules.BAR_P}"
    return f"A one-sided {name} gives p = {test['p']:.2g} for any gain. {bar}; for that, p = {test['p_bar']:.2g}."


def _baseline(test: dict[str, Any] | None) -> Paragraphs:
    yield "## Baseline"
    if test is None:
        yield "None was given, and the leaderboard's scores are on another text, so no gain is claimed."
        return
    spread = f" over {test['seeds']} seed(s)" if test["seeds"] else ""
    spread += f" (deviation {test['val_bpb_std']:.5f})" if test["val_bpb_std"] else ""
    gain = f"The gain is {test['gain_bpb']:+.5f} bits per byte, or {test['gain_nats']:+.5f} nats a token."
    yield f"Baseline: {text(test['name'])}, at {test['val_bpb']:.5f}{spread}. {gain}"
    yield f"{_significance(test)} Verdict: **{test['verdict']}**."
    if changes := test["changes"].items():
        yield "Changed from the baseline:"
        yield bullets(
            f"{code(name)}: {code(as_variable(old))} to {code(as_variable(new))}" for name, (old, new) in changes
        )


def _attempt(seed: int | None, number: int, attempt: dict[str, Any], final: dict[str, Any]) -> list[str]:
    changed = {name: value for name, value in attempt["settings"].items() if final.get(name.lower()) != value}
    settings = " ".join(f"{name.upper()}={as_variable(value)}" for name, value in changed.items())
    score = "did not finish" if attempt["val_bpb"] is None else f"{attempt['val_bpb']:.8f}"
    return [str(seed), str(number), text(settings) or "none", score]


def _attempts(logs: Sequence[RunLog]) -> Paragraphs:
    if all(log.attempts == 1 for log in logs):
        yield "Each seed's evaluation was attempted once."
        return
    counts = ", ".join(f"{log.attempts} for seed {log.seed}" for log in logs)
    yield (
        f"**The evaluation was repeated** on the same exported models. Attempts: {counts}. The logs keep them all. "
        "The last that finished counts, and the command below trains and then makes only that one."
    )
    attempts = [(log, *each) for log in logs for each in enumerate(log.result.get("evaluations", ()), 1)]
    rows = [_attempt(log.seed, number, attempt, log.config) for log, number, attempt in attempts]
    yield table(["seed", "attempt", "settings unlike the final ones", "val_bpb"], rows)


def _method(logs: Sequence[RunLog], listing: Listing | None) -> Paragraphs:
    log = logs[0]
    yield "## Method"
    yield f"The recipe is {code(log.config['recipe'])}, and the model has {log.result['model_params']:,} parameters."
    if listing:
        yield from listing.edits_in_words()
    else:
        yield "The script is packed and has no readable source, so any edit to it is not described here."
    yield bullets(method.describe(log.config, listing.edits.sections if listing else ()))
    yield from _attempts(logs)


def _rules(log: RunLog, listing: Listing | None) -> Paragraphs:
    if listing:
        yield "## Rules"
        yield "The four conditions on an evaluation, the clock and the bytes, each with the lines to read."
        yield listing.rules(log.config)


def _bytes(claims: Claims, log: RunLog, place: Location) -> Paragraphs:
    tokens, size = claims["val_tokens"], claims["val_bytes"]
    official = f" The challenge's text has {rules.VAL_BYTES:,}, a difference of {size / rules.VAL_BYTES - 1:+.4%}."
    yield "## Bytes"
    yield (
        f"The data is {code(log.data['name'])} under the tokenizer {code(log.data['tokenizer'])}. Its validation text "
        f"has {tokens:,} targets and {size:,} bytes.{official if rules.same_text(size) else ''} The score is "
        f"{claims['val_loss']:.8f} nats x {tokens:,} / ln 2 / {size:,} = {claims['val_bpb']:.5f}."
    )
    if log.val_max_tokens:
        yield f"**That text is cut**: `VAL_MAX_TOKENS` kept only its first {log.val_max_tokens:,} stored targets."
    if datasets.fuses_tokens(log):
        yield datasets.fusing_proof(log, place)


def _code(claims: Claims, script: Script, has_source: bool) -> Paragraphs:
    yield "## Code"
    counted = f"`train_gpt.py` is the file that ran, and its {claims['bytes_code']:,} bytes are all counted."
    if not is_packed(script.source):
        yield counted
        return
    yield f"{counted} It unpacks itself: put `print(_s)` in place of its last line to see the minified program."
    if has_source:
        yield (
            "`train_gpt.source.py` is the same program before packing, with its names and comments. It is there to be "
            "read: nothing runs or imports it, so it is not counted. `golf verify` checks that the two match."
        )


def _running(log: RunLog, script: Script, place: Location) -> Paragraphs:
    yield "## To run it again"
    yield f"All commands start in this folder.\n\n{block('pip install -r requirements.txt')}"
    yield datasets.getting_the_data(log, place)
    yield f"Then, for each seed:\n\n{block(rerun.command(log, script, place))}"


def _warnings(warnings: list[str]) -> Paragraphs:
    if warnings:
        yield "## Warnings"
        yield bullets(map(text, warnings))


def readme(claims: Claims, logs: Sequence[RunLog], script: Script, listing: Listing | None, folder: Path) -> str:
    log, place = logs[0], datasets.location(logs[0], folder)
    sections = (
        _opening(claims),
        _results(claims, logs),
        _warnings(claims["warnings"]),
        _baseline(claims["baseline"]),
        _method(logs, listing),
        _rules(log, listing),
        judgement.paragraphs(claims["referee"]),
        _bytes(claims, log, place),
        _code(claims, script, has_source=listing is not None),
        _running(log, script, place),
    )
    return "\n\n".join(paragraph for section in sections for paragraph in section) + "\n"

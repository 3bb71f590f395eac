"""Write a record folder from finished runs, every figure taken from their logs, and verify it.

The runs must be different seeds of one script and one setting, each inside its limits. Runs on other hardware
than 8 x H100, or on another validation text, are filed as a non-record.

  golf record logs/record --name "Wider MLP" --author "Your Name" --github-id yourname
"""

import argparse
import datetime
import hashlib
import json
import re
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from golf.console import FAULT, Finding, add_json_flag, print_json
from golf.errors import UserError
from golf.runs import rules
from golf.runs.logs import RunLog, describe_hardware, differing_settings, find_logs, repeated_seeds
from golf.submit.pages import readme, requirements
from golf.submit.verify import as_rows, report, verify

FORMAT_VERSION = 1


def _check_run(log: RunLog) -> None:
    if not log.environment:
        raise UserError(f"{log.path} was not written by this project's train_gpt.py. Name its runs: OUT_DIR/RUN_ID.")
    if not log.finished:
        raise UserError(f"{log.path} has no final score. Finish it with RESUME=1, or leave it out.")
    if len({launch["code_sha256"] for launch in log.launches}) > 1:
        raise UserError(f"{log.path} was resumed with an edited script, so no one file gives its score. Run it again.")
    if log.config.get("start_from"):
        raise UserError(f"{log.path} began with START_FROM, so it does not show the training. Name the run that does.")


def _check_one_experiment(logs: Sequence[RunLog]) -> None:
    for other in logs[1:]:
        pair = [logs[0], other]
        values = [
            f"{name} ({pair[0].settings.get(name)} and {other.settings.get(name)})" for name in differing_settings(pair)
        ]
        if pair[0].hardware != other.hardware and not values:
            values = [f"hardware ({pair[0].hardware} and {other.hardware})"]
        if values:
            raise UserError(f"{pair[0].path} and {other.path} differ in {', '.join(values)}. Name one setting's runs.")
    if repeated := repeated_seeds(logs):
        twins = " and ".join(str(log.path) for log in logs if log.seed == repeated[0])
        raise UserError(f"seed {repeated[0]} is repeated, in {twins}. Name one run for each seed.")


def _check_limits(log: RunLog, any_time: bool) -> None:
    """The run's own limits, which may be tighter than the challenge's. `verify` then applies the challenge's."""
    for limit, held in log.result["verdict"].items():
        if not held and (limit == "size" or not any_time):
            fix = "Run it again" if limit == "size" else "Run it again, or file it with --non-record"
            raise UserError(f"{log.path} broke its {limit} limit. {fix}.")


def non_record_reasons(logs: Sequence[RunLog]) -> Iterator[str]:
    log, machines = logs[0], {(start["processes"], start["device"]) for log in logs for start in log.launches}
    for count, device in sorted(machines):
        if count != rules.GPUS or rules.GPU_NAME not in device:
            yield f"it ran on {describe_hardware(device, count)}, not {rules.GPUS} x {rules.GPU_NAME}"
    if not rules.same_text(log.data["val_bytes"]):
        yield f"it was scored on {log.data['val_bytes']:,} bytes of text, not the challenge's {rules.VAL_BYTES:,}"


def _script_that_ran(logs: Sequence[RunLog]) -> Path:
    """Never the working copy by name alone: it has probably been edited since."""
    places = [log.folder / "train_gpt.py" for log in logs] + [logs[0].path.with_name("train_gpt.py")]
    for path in places:
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == logs[0].environment["code_sha256"]:
            return path
    raise UserError(f"{places[0]} is missing or is not the file that ran. Copy the run's folder along with its log.")


def _seed_result(log: RunLog) -> dict[str, Any]:
    scores = {"val_loss": log.val_loss, "val_bpb": log.val_bpb, "artifact_bytes": log.bytes_total}
    counted = ("steps", "step_avg_ms", "train_seconds", "eval_seconds", "resumes")
    return scores | {name: round(log.result[name], 3) for name in counted}


def submission(logs: Sequence[RunLog], args: argparse.Namespace, reasons: list[str]) -> dict[str, Any]:
    seeds = {str(log.seed): _seed_result(log) for log in logs}
    bpb, first = [seed["val_bpb"] for seed in seeds.values()], logs[0]
    return {
        "format_version": FORMAT_VERSION,
        "author": args.author,
        "github_id": args.github_id,
        "name": args.name,
        "blurb": args.blurb or f"RECIPE={first.config['recipe']}, {first.result['model_params']:,} parameters.",
        "date": args.date.isoformat(),
        "track": rules.NON_RECORD_TRACK if reasons else rules.RECORD_TRACK,
        "non_record_reasons": reasons,
        "val_bpb": round(statistics.mean(bpb), 8),
        "val_loss": round(statistics.mean(seed["val_loss"] for seed in seeds.values()), 8),
        "val_bpb_std": round(statistics.stdev(bpb), 8) if len(bpb) > 1 else None,
        "val_tokens": first.val_tokens,
        "val_bytes": first.data["val_bytes"],
        "bytes_total": max(seed["artifact_bytes"] for seed in seeds.values()),
        "bytes_code": first.bytes_code,
        "seeds": [log.seed for log in logs],
        "seed_results": seeds,
        "hardware": first.hardware,
        "pytorch_version": first.environment["torch"],
    }


def _fill(draft: Path, folder: Path, logs: Sequence[RunLog], claims: dict[str, Any]) -> None:
    script = _script_that_ran(logs)
    shutil.copyfile(script, draft / "train_gpt.py")
    for log in logs:
        shutil.copyfile(log.path, draft / f"train_seed{log.seed}.log")
    pages = {
        "submission.json": json.dumps(claims, indent=2, ensure_ascii=False) + "\n",
        "README.md": readme(claims, logs[0], script, folder),
        "requirements.txt": requirements(logs[0]),
    }
    for name, text in pages.items():
        (draft / name).write_text(text, encoding="utf-8")


def _write(folder: Path, logs: Sequence[RunLog], claims: dict[str, Any]) -> list[Finding]:
    """The folder appears whole and verified, or not at all."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        _fill(draft, folder, logs, claims)
        findings = verify(draft)
        if fault := next((finding for finding in findings if finding.status == FAULT), None):
            fix = " It can be filed with --non-record." if fault.check.endswith("_time") else ""
            raise UserError(f"the record would fail `golf verify` on {fault.check}: {fault.message}.{fix}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as beside:
            Path(shutil.move(draft, beside)).rename(folder)
    return findings


def _folder(args: argparse.Namespace, track: str) -> Path:
    slug = re.sub(r"[^\w.+-]+", "_", args.name).strip("_.")[:100]
    if not (slug and args.author.strip() and args.github_id.strip()):
        raise UserError("--name, --author and --github-id each need a letter or a digit.")
    folder = args.out / track / f"{args.date.isoformat()}_{slug}"
    if folder.exists():
        raise UserError(f"{folder} exists. Give another --name, or delete it first.")
    return folder


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2026-04-30") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="OUT_DIR/RUN_ID, or a folder of runs")
    parser.add_argument("--name", required=True, metavar="TEXT", help="the entry's title; it also names the folder")
    parser.add_argument("--author", required=True, metavar="TEXT", help="your name")
    parser.add_argument("--github-id", required=True, metavar="TEXT", help="your GitHub user name")
    parser.add_argument("--blurb", metavar="TEXT", help="a sentence or two on what is new")
    parser.add_argument(
        "--date", type=_date, default=datetime.date.today(), metavar="YYYY-MM-DD", help="default: today"
    )
    parser.add_argument("--out", type=Path, default=Path("records"), metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--non-record", action="store_true", help="file it as a non-record, which has no time limits")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    logs = sorted(find_logs(args.runs), key=lambda log: log.seed or 0)
    for log in logs:
        _check_run(log)
        _check_limits(log, any_time=args.non_record)
    _check_one_experiment(logs)
    reasons = list(non_record_reasons(logs)) or (["its author filed it as one"] if args.non_record else [])
    claims = submission(logs, args, reasons)
    folder = _folder(args, claims["track"])
    findings = _write(folder, logs, claims)
    if args.json:
        print_json({"folder": str(folder), "submission": claims, "findings": as_rows(findings)})
        return 0
    report(findings, as_json=False)
    if reasons:
        print(f"Filed as a non-record: {'; '.join(reasons)}.")
    print(folder)
    return 0

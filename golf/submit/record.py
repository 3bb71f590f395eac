"""Write a record folder from finished runs, every figure taken from their logs, and verify it.

The runs must be different seeds of one script and one setting, each inside its limits. Runs on other hardware
than 8 x H100, on an emulated clock, or on another or a cut validation text, are filed as a non-record. The README
tests them against the leaderboard's top entry, unless --baseline or --published names another. Each run goes before
`golf referee`, which runs its script, and one whose score does not stand is refused.

  golf record logs/record --into ../parameter-golf --name "Wider MLP" --author "Your Name" --github-id yourname
"""

import argparse
import datetime
import json
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from golf.console import FAULT, Finding, add_json_flag, print_json
from golf.errors import UserError
from golf.paths import user_path
from golf.referee.command import add_referee_options, referee_options
from golf.referee.verdict import STANDS, Verdict
from golf.runs import rules
from golf.runs.compare import add_published_options
from golf.runs.logs import find_logs
from golf.runs.run import RunLog
from golf.script.frozen import Script
from golf.script.source import is_packed
from golf.submit import admission, datasets, judgement
from golf.submit.baseline import comparison
from golf.submit.listing import Listing
from golf.submit.pages import readme
from golf.submit.rerun import requirements
from golf.submit.scorings import best_entry
from golf.submit.verify import as_rows, report, verify

FORMAT_VERSION = 1


def _seed_result(log: RunLog) -> dict[str, Any]:
    scores: dict[str, Any] = {"val_loss": log.val_loss, "val_bpb": log.val_bpb, "artifact_bytes": log.bytes_total}
    if unmixed := log.result.get("unmixed_bpb"):
        scores["unmixed_bpb"] = round(unmixed, 8)
    if emulated := log.result.get("emulated"):
        scores["emulated"] = emulated
    counted = ("steps", "step_avg_ms", "train_seconds", "eval_seconds", "resumes")
    return scores | {name: round(log.result[name], 3) for name in counted} | {"evaluation_attempts": log.attempts}


def _warnings(logs: Sequence[RunLog]) -> list[str]:
    """What several seeds say alike is said once."""
    seeds: dict[str, list[str]] = {}
    for log in logs:
        for warning in dict.fromkeys(admission.warnings_of(log)):
            seeds.setdefault(warning, []).append(str(log.seed))
    return [f"Seed{'s' * (len(of) > 1)} {', '.join(of)}: {warning}" for warning, of in seeds.items()]


def _each_once(names: Iterable[str | None]) -> str | None:
    return " and ".join(dict.fromkeys(filter(None, names))) or None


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
        "val_max_tokens": first.val_max_tokens,
        "bytes_total": max(seed["artifact_bytes"] for seed in seeds.values()),
        "bytes_code": first.bytes_code,
        "seeds": [log.seed for log in logs],
        "seed_results": seeds,
        "hardware": _each_once(log.hardware for log in logs),  # Emulated seeds may each have had their own.
        "scored_on": _each_once(log.scored_on for log in logs),
        "pytorch_version": first.trained_on["torch"],
        "baseline": comparison(logs, args),
        "warnings": _warnings(logs),
    }


def _fill(draft: Path, folder: Path, logs: Sequence[RunLog], claims: dict[str, Any]) -> None:
    script = admission.script_that_ran(logs)
    shutil.copyfile(script, draft / "train_gpt.py")
    if source := admission.source_that_ran(logs, script):
        shutil.copyfile(source, draft / "train_gpt.source.py")
    for log in logs:
        shutil.copyfile(log.file, draft / f"train_seed{log.seed}.log")
    readable = draft / ("train_gpt.source.py" if source else "train_gpt.py")
    listing = None if is_packed(readable.read_bytes()) else Listing(readable)
    pages = {
        "submission.json": json.dumps(claims, indent=2, ensure_ascii=False) + "\n",
        "README.md": readme(claims, logs, Script(script, packed=False), listing, folder),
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
    if args.into and not args.into.is_dir():
        raise UserError(f"--into {args.into} is not a folder. Name your checkout of the challenge's repository.")
    parent = args.into / "records" / f"track_{track}" if args.into else args.out / track
    folder = parent / f"{args.date.isoformat()}_{slug}"
    if folder.exists():
        raise UserError(f"{folder} exists. Give another --name, or delete it first.")
    return folder


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2026-04-30") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=user_path, metavar="RUN", help="OUT_DIR/RUN_ID, or a folder of runs")
    parser.add_argument("--name", required=True, metavar="TEXT", help="the entry's title; it also names the folder")
    parser.add_argument("--author", required=True, metavar="TEXT", help="your name")
    parser.add_argument("--github-id", required=True, metavar="TEXT", help="your GitHub user name")
    parser.add_argument("--blurb", metavar="TEXT", help="a sentence or two on what is new")
    parser.add_argument(
        "--date", type=_date, default=datetime.date.today(), metavar="YYYY-MM-DD", help="default: today"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--into", type=user_path, metavar="CHECKOUT", help="your fork of the challenge; writes under records/track_*")
    add("--out", type=user_path, default="records", metavar="FOLDER", help="a folder of records; default: %(default)s")
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--baseline", nargs="+", type=user_path, metavar="RUN", help="the runs, or entry, to beat")
    add_published_options(parser, against)
    parser.add_argument("--non-record", action="store_true", help="file it as a non-record, which has no time limits")
    add_referee_options(parser)
    add_json_flag(parser)


def _missing_source(folder: Path) -> list[str]:
    if not is_packed((folder / "train_gpt.py").read_bytes()) or (folder / "train_gpt.source.py").exists():
        return []
    return ["the runs kept no readable source that matches their packed script, so the record has none."]


def _unjudged(verdicts: dict[str, Verdict]) -> list[str]:
    doubts = {seed: verdict.reason for seed, verdict in verdicts.items() if verdict.outcome != STANDS}
    return [f"the entry says that the referee could not judge seed {seed}: {why}" for seed, why in doubts.items()]


def _print_data_hint(log: RunLog, folder: Path) -> None:
    """The README's paths are for its readers. The author has the data already."""
    if not all((folder / path).exists() for path in datasets.location(log, folder)):
        paths = {name.upper(): Path(log.config[name]).absolute() for name in datasets.Location._fields}
        variables = " ".join(f"{name}={shlex.quote(str(path))}" for name, path in paths.items())
        print(f"To run the README's command on the data that you have, give it {variables}")


def run(args: argparse.Namespace) -> int:
    latest = find_logs(args.runs)
    logs = best_entry(latest, any_time=args.non_record)
    for log in logs:
        if log not in latest:
            print(f"warning: the latest score fits no record, so this takes {log.folder}.", file=sys.stderr)
    reasons = list(admission.non_record_reasons(logs)) or (["its author filed it as one"] if args.non_record else [])
    claims = submission(logs, args, reasons)
    folder = _folder(args, claims["track"])
    admission.script_that_ran(logs)  # What can be refused at once comes before the referee's minutes.
    verdicts = judgement.verdicts(logs, referee_options(args))
    claims["referee"] = {seed: judgement.as_claim(verdict) for seed, verdict in verdicts.items()}
    findings = _write(folder, logs, claims)
    for warning in claims["warnings"] + _missing_source(folder) + _unjudged(verdicts):
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print_json({"folder": str(folder), "submission": claims, "findings": as_rows(findings)})
        return 0
    report(findings, as_json=False)
    standing = sum(verdict.outcome == STANDS for verdict in verdicts.values())
    print(f"Referee: the score stands for {standing} of {len(verdicts)} seed(s).")
    if test := claims["baseline"]:
        print(f"Against {test['name']} ({test['val_bpb']:.5f}): {test['verdict']}.")
    if reasons:
        print(f"Filed as a non-record: {'; '.join(reasons)}.")
    _print_data_hint(logs[0], folder)
    print(folder)
    return 0

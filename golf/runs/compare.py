"""Group runs by their settings, show what differs, and test each group's score against a baseline.

The baseline is the first group, unless --baseline or --published names another. The tests are Welch's, one-sided:
`p` is for any gain, and `p_bar` for a gain of more than 0.005 nats a token. The challenge's bar is p_bar < 0.01.
The folder of a factorial sweep also gets its parts' effects, from all the seeds that it holds.

  golf compare logs/proxy --baseline baseline
  golf compare logs/attempt --published 1.05651 --published-std 0.00036
"""

import argparse
import math
import shlex
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from scipy.stats import ttest_ind_from_stats

from golf.console import add_json_flag, format_table, positive, print_json
from golf.errors import UserError
from golf.factorial.design import stored_design
from golf.factorial.report import DesignReport
from golf.paths import user_path
from golf.runs import rules
from golf.runs.groups import Group, group_logs
from golf.runs.logs import RunLog, differing_settings, find_logs

MOST_SEEDS = 100


@dataclass(frozen=True)
class Scores:
    """Bits per byte over seeds. A published figure with no deviation is exact: its deviation is 0."""

    name: str
    count: int
    mean: float
    std: float | None  # None for one seed.
    nats_per_bpb: float | None  # Nats a token for each bit a byte; it depends on the tokenizer.
    val_bytes: float | None


@dataclass(frozen=True)
class Test:
    verdict: str
    gain_bpb: float | None = None
    gain_nats: float | None = None
    p: float | None = None
    p_bar: float | None = None
    bar_met: bool = False
    seeds_needed: int | None = None


def welch(candidate: Scores, baseline: Scores, margin: float) -> float | None:
    """The p-value against "the candidate's mean is not `margin` lower than the baseline's"."""
    if candidate.std is None or baseline.std is None:
        return None
    if candidate.std == baseline.std == 0:  # The seed had no effect, so nothing was sampled.
        return None
    ours = (candidate.mean + margin, candidate.std, candidate.count)
    theirs = (baseline.mean, baseline.std, baseline.count)
    return float(ttest_ind_from_stats(*ours, *theirs, equal_var=False, alternative="less").pvalue)


def seeds_needed(candidate: Scores, baseline: Scores, margin: float, fixed_baseline: bool) -> int | None:
    """How many seeds a side would clear the bar, if the means and deviations stayed as they are."""
    for count in range(candidate.count, MOST_SEEDS + 1):
        other = baseline if fixed_baseline else replace(baseline, count=max(count, baseline.count))
        p = welch(replace(candidate, count=count), other, margin)
        if p is not None and p < rules.BAR_P:
            return count
    return None


def _verdict(p: float | None, p_bar: float | None, beyond_bar: bool) -> str:
    if p is None or p_bar is None:
        return "too few seeds to tell"
    if p_bar < rules.BAR_P:
        return "bar met"
    if p < rules.BAR_P:
        return "better, bar not met"
    if p > 1 - rules.BAR_P:
        return "worse"
    return "too few seeds to tell" if beyond_bar else "no clear difference"


def judge(candidate: Scores, baseline: Scores) -> Test:
    if candidate.val_bytes and baseline.val_bytes and not rules.same_text(candidate.val_bytes, baseline.val_bytes):
        return Test(f"not comparable: scored on {candidate.val_bytes:,.0f} bytes, not {baseline.val_bytes:,.0f}")
    # Losses under two tokenizers cannot be subtracted, so the gain in bits a byte is put into the baseline's nats.
    rate = baseline.nats_per_bpb or candidate.nats_per_bpb
    if rate is None:
        return Test(
            "no loss in the logs, so no bar in nats", baseline.mean - candidate.mean, p=welch(candidate, baseline, 0)
        )
    gain, margin = baseline.mean - candidate.mean, rules.BAR_NATS / rate
    p, p_bar = welch(candidate, baseline, 0), welch(candidate, baseline, margin)
    met = p_bar is not None and p_bar < rules.BAR_P
    needed = None if met else seeds_needed(candidate, baseline, margin, fixed_baseline=baseline.nats_per_bpb is None)
    return Test(_verdict(p, p_bar, gain > margin), gain, gain * rate, p, p_bar, met, needed)


def _values(logs: Sequence[RunLog], figure: str) -> list[float]:
    return [value for log in logs if (value := getattr(log, figure)) is not None]


def _mean(logs: Sequence[RunLog], figure: str) -> float | None:
    return statistics.mean(values) if (values := _values(logs, figure)) else None


def group_scores(group: Group) -> Scores:
    bpb = _values(group.logs, "val_bpb")
    rate = _mean(group.logs, "nats_per_bpb")
    std = statistics.stdev(bpb) if len(bpb) > 1 else None
    return Scores(group.name, len(bpb), statistics.mean(bpb), std, rate, _mean(group.logs, "implied_bytes"))


def _once_per_seed(group: Group) -> Group:
    """A seed run twice is no second sample."""
    kept: dict[object, RunLog] = {}
    for log in group.logs:
        first = kept.setdefault((log.path, log.part) if log.seed is None else log.seed, log)
        if first is not log:
            print(f"warning: {log.place} repeats the seed of {first.place} and is left out", file=sys.stderr)
    return replace(group, logs=list(kept.values()))


def finished_groups(paths: Sequence[Path]) -> list[Group]:
    logs = find_logs(paths)
    if not any(log.finished for log in logs):
        raise UserError("none of these runs has a final score yet. `golf plot` shows a run in progress.")
    for log in logs:
        if not log.finished:
            print(f"warning: {log.place} has no final score and is left out", file=sys.stderr)
    return [_once_per_seed(group) for group in group_logs([log for log in logs if log.finished])]


def design_reports(paths: Sequence[Path], groups: Sequence[Group]) -> dict[str, DesignReport]:
    """By folder. One row against another mixes many parts, so the groups' own tests say little of a design."""
    reports = {}
    for folder in paths:
        if design := stored_design(folder):
            rows = {design.name(row): row for row in design.rows}
            scores = {}
            for log in (log for group in groups for log in group.logs if log.path.parent.resolve() == folder.resolve()):
                name, _, seed = log.path.stem.rpartition("_seed")
                if name in rows and seed.isdecimal() and log.val_bpb:
                    scores[rows[name], int(seed)] = log.val_bpb
            seeds = {seed for _, seed in scores}
            reports[str(folder)] = DesignReport(design, scores, planned=len(rows) * len(seeds))
    return reports


def published_scores(args: argparse.Namespace) -> Scores | None:
    """What the options of `add_published_options` describe."""
    if args.published is None:
        if (args.published_std, args.published_seeds, args.published_bytes) != (None, None, None):
            raise UserError("--published-std, -seeds and -bytes describe a score: give it with --published.")
        return None
    if not 0 < args.published < math.inf or not 0 <= (args.published_std or 0) < math.inf:
        raise UserError("--published takes bits per byte above 0, and --published-std a deviation of 0 or more.")
    if args.published_seeds is not None and (args.published_seeds < 2 or not args.published_std):
        raise UserError("--published-seeds takes 2 or more, and needs --published-std.")
    seeds, val_bytes = args.published_seeds or rules.SEEDS, args.published_bytes or rules.VAL_BYTES
    return Scores("published", seeds, args.published, args.published_std or 0, None, val_bytes)


def _baseline(groups: Sequence[Group], args: argparse.Namespace) -> tuple[Group | None, Scores]:
    if published := published_scores(args):
        return None, published
    named = [group for group in groups if args.baseline in (None, group.name)]
    if not named:
        choices = ", ".join(shlex.quote(group.name) for group in groups)
        raise UserError(f"no group is called {args.baseline}. --baseline takes: {choices}")
    return named[0], group_scores(named[0])


def _summary(group: Group, differing: Sequence[str], test: Test | None) -> dict[str, Any]:
    scores, settings = group_scores(group), group.logs[0].settings
    return {
        "name": group.name,
        "logs": [str(log.path) for log in group.logs],
        "seeds": [log.seed for log in group.logs],
        "val_bpb": scores.mean,
        "val_bpb_std": scores.std,
        **{figure: _mean(group.logs, figure) for figure in ("val_loss", "steps", "train_seconds")},
        "emulated": bool(group.logs[0].emulated_gpus),
        "bytes_total": max(_values(group.logs, "bytes_total"), default=None),
        "settings": {name: settings.get(name) for name in differing},
        "test": test and asdict(test),
    }


def _shown(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _row(summary: dict[str, Any]) -> list[object]:
    test = summary["test"] or {"verdict": "baseline"}
    more = f"; about {test['seeds_needed']} seeds would meet it" if test.get("seeds_needed") else ""
    figures = [("val_bpb", ".5f"), ("val_bpb_std", ".5f"), ("steps", ".0f"), ("bytes_total", ",")]
    tested = [("gain_bpb", "+.5f"), ("gain_nats", "+.5f"), ("p", ".2g"), ("p_bar", ".2g")]
    cells = [_shown(summary[key], form) for key, form in figures] + [_shown(test.get(k), form) for k, form in tested]
    return [summary["name"], len(summary["seeds"]), *cells, test["verdict"] + more]


def _clipped(value: object) -> str | None:
    text = str(value)
    return None if value is None else text if len(text) <= 32 else f"{text[:14]}...{text[-15:]}"


def _print_settings(summaries: Sequence[dict[str, Any]]) -> None:
    """Two scripts share few knob names. A table of those that only one of them logs would bury the rest."""
    rows = [[name, *(summary["settings"][name] for summary in summaries)] for name in summaries[0]["settings"]]
    shared = [row for row in rows if len(set(map(repr, row[1:])) - {"None"}) > 1]
    if shared:
        print(format_table(["setting", *(s["name"] for s in summaries)], ([*map(_clipped, row)] for row in shared)))
    if len(shared) < len(rows):
        print(f"({len(rows) - len(shared)} more are in only some of the logs; --json lists them)")
    if rows:
        print()


def add_published_options(parser: argparse.ArgumentParser, against: argparse._MutuallyExclusiveGroup) -> None:
    against.add_argument("--published", type=float, metavar="BPB", help="test against this score instead")
    parser.add_argument("--published-std", type=float, metavar="BPB", help="its deviation (default: taken as exact)")
    parser.add_argument("--published-seeds", type=int, metavar="N", help=f"its seeds (default: {rules.SEEDS})")
    text = f"the bytes of its validation text (default: the challenge's {rules.VAL_BYTES})"
    parser.add_argument("--published-bytes", type=positive, metavar="N", help=text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="OUT_DIR/RUN_ID, a log, or a folder of logs"
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--baseline", metavar="GROUP", help="the group to test the others against")
    add_published_options(parser, against)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    groups = finished_groups(args.runs)
    base_group, baseline = _baseline(groups, args)
    differing = differing_settings([group.logs[0] for group in groups])
    tests = [None if group is base_group else judge(group_scores(group), baseline) for group in groups]
    summaries = [_summary(group, differing, test) for group, test in zip(groups, tests)]
    designs = design_reports(args.runs, groups)
    if args.json:
        effects = {folder: report.as_json() for folder, report in designs.items()}
        print_json(
            {"baseline": {"name": baseline.name, "val_bpb": baseline.mean}, "groups": summaries, "designs": effects}
        )
        return 0
    _print_settings(summaries)
    header = ["group", "seeds", "val_bpb", "std", "steps", "bytes", "gain_bpb", "gain_nats", "p", "p_bar", "verdict"]
    print(format_table(header, map(_row, summaries)))
    if emulated := [summary["name"] for summary in summaries if summary["emulated"]]:
        print(f"\nOn an emulated clock, so no record: {', '.join(emulated)}.")
    if any(tests):
        print(
            f"\nThe bar: {rules.BAR_NATS} nats below {baseline.name} ({baseline.mean:.5f}), at p_bar < {rules.BAR_P}."
        )
    for folder, report in designs.items():
        print(f"\nThe parts of the design in {folder}:\n{report.as_text()}")
    return 0

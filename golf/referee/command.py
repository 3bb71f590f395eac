"""Check a finished run's score from outside its script, which may have been edited.

It counts the targets and the bytes itself, scores samples of the text with the exported model, and replays an
evaluation that adapts. This runs the script in the run's folder, so use it only on runs that you trust.
Exits with 0 if the score stands, 1 if it is false, and 2 if it cannot be judged.

  golf referee logs/contender_s42
"""

import argparse
import sys

from golf.console import add_json_flag, format_table, print_json, whole_number
from golf.errors import UserError
from golf.paths import user_path
from golf.referee.verdict import FAILS, STANDS, UNJUDGED, Options, judge
from golf.runs.diff.losses import find_folder

EXIT_STATUS = {STANDS: 0, FAILS: 1, UNJUDGED: 2}
FEWEST_TARGETS = 256


def add_referee_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=user_path, metavar="FOLDER", help="the run's data, if it has moved")
    add("--tokenizer", type=user_path, metavar="FILE", help="the same for a tokenizer kept apart from it")
    add(
        "--targets",
        type=whole_number(FEWEST_TARGETS),
        metavar="N",
        help="in each of the referee's replays; more take longer and show a smaller error",
    )


def referee_options(args: argparse.Namespace) -> Options:
    if args.data and not any(args.data.glob("fineweb_val_*.bin")):
        raise UserError(f"--data {args.data} holds no fineweb_val_*.bin. Name the folder that you use as DATA_PATH.")
    if args.tokenizer and not args.tokenizer.is_file():
        raise UserError(f"--tokenizer {args.tokenizer} is not a file. Name the run's .model or .vocab.")
    return Options([args.data] if args.data else [], [args.tokenizer] if args.tokenizer else [], args.targets)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=user_path, metavar="RUN", help="OUT_DIR/RUN_ID, or its log")
    add_referee_options(parser)
    parser.add_argument("--seed", type=whole_number(0), default=0, metavar="N", help="look at other samples")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    options = referee_options(args)._replace(seed=args.seed)
    folder = find_folder(args.run)
    print(f"referee: running {folder / 'train_gpt.py'}", file=sys.stderr, flush=True)
    verdict = judge(folder, options)
    if args.json:
        print_json(verdict.as_json())
    else:
        print(format_table(["check", "verdict", "detail"], (finding[:3] for finding in verdict.findings)))
        score = "The score" if verdict.val_bpb is None else f"The score of {verdict.val_bpb:.5f} bits per byte"
        endings = {STANDS: "stands", FAILS: "does not stand", UNJUDGED: "could not be judged"}
        print(f"{score} {endings[verdict.outcome]}.")
    return EXIT_STATUS[verdict.outcome]

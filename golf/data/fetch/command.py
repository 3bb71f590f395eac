"""Download a hosted data set, check every file, and repair what is missing or damaged.

Variants: sp1024, sp4096, sp8192, caseops (shards and their tokenizer), raw (the text, about 45 GB), and scylla (the
default recipe's set, which nobody hosts: it is built here from the raw text).
Run it again at any time: it goes on where it stopped, and when all is there it needs no network.
"""

import argparse
from pathlib import Path

from golf.console import whole_number
from golf.data.fetch.mirror import DEFAULT_WORKERS, Mirror, Options
from golf.data.hosted import RAW_TEXT, find_variant
from golf.data.layout import find_shards
from golf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    workers = f"downloads at a time; default: {DEFAULT_WORKERS}. For scylla, encoders; default: every core"
    add("variant", metavar="VARIANT")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="default: ./data")
    add("--train-shards", type=whole_number(0), metavar="N", help="each holds 100 million tokens; default: 80")
    add("--workers", type=whole_number(1), metavar="N", help=workers)
    add("--rehash", action="store_true", help="also hash files that have not been touched since their last check")


def _ready(folder: Path) -> str:
    return f"DATA_PATH={folder} is ready, with {len(find_shards(folder, 'train'))} training shards"


def _fetch_hosted(args: argparse.Namespace) -> str:
    variant = find_variant(args.variant)
    if not variant.dataset and args.train_shards is not None:
        raise UserError("the raw text is one file. Give --train-shards to `golf data build` instead.")
    mirror = Mirror(variant, Options(args.data_dir, args.train_shards, args.workers or DEFAULT_WORKERS, args.rehash))
    mirror.complete()
    return _ready(mirror.folder) if variant.dataset else f"{mirror.folder / RAW_TEXT} is ready"


def _fetch_scylla(args: argparse.Namespace) -> str:
    from golf.data.fetch import scylla  # It brings the build's libraries, which a download does without.

    return _ready(scylla.provide(args.data_dir, args.train_shards, args.workers, args.rehash))


def run(args: argparse.Namespace) -> int:
    print(_fetch_scylla(args) if args.variant.lower() == "scylla" else _fetch_hosted(args))
    return 0

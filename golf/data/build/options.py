"""The options of `golf data build`, and the combinations of them that it refuses."""

import argparse
from pathlib import Path

from golf import inside as gpt
from golf.console import add_json_flag, positive, whole_number
from golf.data.build.inputs import FORMATS
from golf.data.hosted import RAW_TEXT, RAW_VAL_DOCS
from golf.data.tokenizers.decode import TokenMonsterDecoder, decoder_for
from golf.data.workers import usable_cores
from golf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="JSON Lines, Parquet or text files, or folders of them")
    add("--out", type=Path, required=True, metavar="DIR", help="the data set's folder: DATA_PATH when training")
    add("--overwrite", action="store_true", help="replace a data set that is already in DIR")
    add("--shard-tokens", type=whole_number(2, 2**31 - 1), default=10**8, metavar="N", help="default: 100000000")
    add("--train-shards", type=positive, metavar="N", help="stop when this many training shards are full")
    add("--drop-repetitive", action="store_true", help="drop training documents that zlib shrinks over fivefold")
    add("--workers", type=positive, default=usable_cores(), metavar="N", help="default: every core")
    add_json_flag(parser)
    _add_reading_arguments(parser)
    _add_tokenizer_arguments(parser)


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("validation split (one of)").add_mutually_exclusive_group().add_argument
    add("--val-docs", type=positive, metavar="N", help="hold out the first N documents")
    add("--val", type=Path, action="append", metavar="INPUT", help="a separate file or folder; may be repeated")
    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="default: told from each file's name and first bytes")
    add("--text-field", metavar="NAME", help="default: `text`, a usual other name, or the only string")
    add("--separator", metavar="TEXT", help=r"between documents in a text file, such as '\n\n'; default: one a file")


def _add_tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tokenizer (--tokenizer or --vocab-size)")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--tokenizer", type=Path, metavar="FILE", help="a SentencePiece .model or a TokenMonster .vocab")
    add("--vocab-size", type=whole_number(270, 65536), metavar="N", help="train a new SentencePiece model")
    add = group.add_argument
    add("--caseops", action="store_true", help="new model: lower case with markers for capitals")
    add("--normalize", action="store_true", help="new model: NFKC and merged white space, as in the challenge; lossy")
    add("--sample-mb", type=positive, default=32, metavar="N", help="new model: text to learn from; default: 32")
    add("--fuse-case", action="store_true", help="CaseOps: store a space and a marker as one token")
    add("--document-marker", action="store_true", help="TokenMonster: open each document with an extra id")


def settle_split(args: argparse.Namespace) -> None:
    if args.inputs[0].name.startswith(RAW_TEXT) and not args.val:
        args.val_docs = args.val_docs or RAW_VAL_DOCS
        if args.val_docs < RAW_VAL_DOCS:
            raise UserError(
                f"the challenge scores the first {RAW_VAL_DOCS:,} documents of {RAW_TEXT}, "
                f"and --val-docs {args.val_docs} would train on some of them. Leave --val-docs out."
            )
    if not (args.val or args.val_docs):
        raise UserError("choose the validation split: --val-docs N holds out the first N documents, or --val INPUT.")


def check_tokenizer_options(args: argparse.Namespace) -> None:
    case_ops, monster = args.caseops, False
    if args.tokenizer:
        tokenizer = gpt.load_tokenizer(args.tokenizer)
        case_ops, monster = tokenizer.caseops, isinstance(decoder_for(args.tokenizer), TokenMonsterDecoder)
        if args.normalize or (args.caseops and not case_ops):
            raise UserError("--caseops and --normalize shape a new model. Drop them, or use --vocab-size.")
        if tokenizer.vocab_size + args.document_marker > 1 << 16:
            raise UserError(f"{args.tokenizer} has more ids than the 65,536 that a shard can hold. Use a smaller one.")
    if args.fuse_case and not case_ops:
        raise UserError(
            "--fuse-case needs CaseOps. Pass a CaseOps model as --tokenizer, or --vocab-size and --caseops."
        )
    if args.document_marker and not monster:
        raise UserError("--document-marker is for TokenMonster; a SentencePiece model has its own. Drop the option.")

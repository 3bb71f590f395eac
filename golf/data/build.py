"""Turn your own text into shards, with a manifest that binds them to their tokenizer.

    golf data build docs.jsonl --out data/datasets/mine --vocab-size 1024 --val-docs 200
    golf data build train/ --val val/ --out data/datasets/mine --tokenizer my.model

An interrupted build goes on where it stopped when the same command is run again.
"""

import argparse
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from golf.data import vocabulary
from golf.data.console import note, whole_number
from golf.data.corpus import Corpus
from golf.data.decode import TokenMonsterDecoder, decoder_for
from golf.data.encode import Encoded, Job
from golf.data.filters import fingerprint, is_repetitive
from golf.data.hosted import RAW_TEXT, RAW_VAL_DOCS
from golf.data.inputs import FORMATS
from golf.data.manifest import (
    DATASET_FORMAT,
    MANIFEST,
    TOLERANCE,
    Json,
    hash_file,
    read_state,
    write_atomically,
    write_json,
)
from golf.data.script import script
from golf.data.shards import find_shards
from golf.data.splits import DROP_REASONS, Splits, batches
from golf.data.staging import Staging, locked
from golf.data.workers import mapper, usable_cores
from golf.errors import UserError
from golf.output import add_json_flag, format_table, print_json

NEW_TOKENIZER = "tokenizer.model"
NOT_IN_RECIPE = ("inputs", "val", "tokenizer", "out", "workers", "overwrite", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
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
    add("--val-docs", type=whole_number(1), metavar="N", help="hold out the first N documents")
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
    add("--sample-mb", type=whole_number(1), default=32, metavar="N", help="new model: text to learn from; default: 32")
    add("--fuse-case", action="store_true", help="CaseOps: store a space and a marker as one token")
    add("--document-marker", action="store_true", help="TokenMonster: open each document with an extra id")


def _settle_split(args: argparse.Namespace) -> None:
    if args.inputs[0].name.startswith(RAW_TEXT) and not args.val:
        args.val_docs = args.val_docs or RAW_VAL_DOCS
        if args.val_docs < RAW_VAL_DOCS:
            raise UserError(
                f"the challenge scores the first {RAW_VAL_DOCS:,} documents of {RAW_TEXT}, "
                f"and --val-docs {args.val_docs} would train on some of them. Leave --val-docs out."
            )
    if not (args.val or args.val_docs):
        raise UserError("choose the validation split: --val-docs N holds out the first N documents, or --val INPUT.")


def _check_tokenizer_options(args: argparse.Namespace) -> None:
    case_ops, monster = args.caseops, False
    if args.tokenizer:
        tokenizer = script().load_tokenizer(args.tokenizer)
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


def _recipe(args: argparse.Namespace, corpus: Corpus) -> Json:
    """All that decides the output, so that work is kept only if it would come out the same."""
    options = {name: value for name, value in vars(args).items() if name not in NOT_IN_RECIPE}
    return {"inputs": corpus.digest(), "tokenizer": args.tokenizer and hash_file(args.tokenizer), **options}


def _train_tokenizer(args: argparse.Namespace, corpus: Corpus) -> bytes:
    held_out = set(map(fingerprint, corpus.val()))
    documents = (text for text in corpus.train() if text.strip() and fingerprint(text) not in held_out)
    kept = (text for text in documents if not (args.drop_repetitive and is_repetitive(text)))
    if not (sample := vocabulary.sample(kept, args.sample_mb * 10**6)):
        raise UserError("every training document is empty, repetitive or a repeat of a validation one. Add text.")
    note(f"Training a tokenizer of {args.vocab_size} pieces on {sum(map(len, sample)):,} bytes")
    return vocabulary.train_model(sample, args.vocab_size, args.caseops, args.normalize)


def _tokenizer_name(args: argparse.Namespace) -> str:
    return args.tokenizer.name if args.tokenizer else NEW_TOKENIZER


def _stage_tokenizer(args: argparse.Namespace, corpus: Corpus, staging: Staging) -> Path:
    path = staging.folder / _tokenizer_name(args)
    if not path.exists():
        write_atomically(path, args.tokenizer.read_bytes() if args.tokenizer else _train_tokenizer(args, corpus))
    return path


def _fused(document: Encoded, space_id: int) -> Encoded:
    sizes = np.frombuffer(document.sizes, "<u2") if document.sizes else None
    tokens, sizes = script().fuse_case_tokens(np.frombuffer(document.tokens, "<u2"), space_id, sizes)
    size_bytes = b"" if sizes is None else sizes.astype("<u2").tobytes()
    return document._replace(tokens=tokens.astype("<u2").tobytes(), sizes=size_bytes)


def _write_splits(args: argparse.Namespace, corpus: Corpus, splits: Splits, job: Job, tokenizer: Any) -> None:
    with mapper(job, args.workers, isolate=isinstance(job.decoder, TokenMonsterDecoder)) as run_job:

        def encoded(documents: Iterator[bytes], split: str) -> Iterator[Encoded]:
            results = chain.from_iterable(run_job(batches(documents), split=split))
            return (_fused(result, tokenizer.space_id) for result in results) if args.fuse_case else results

        splits.write_val(encoded(corpus.val(), "val"))
        if splits.train.read:
            note(f"Going on after {splits.train.read:,} training documents")
        max_tokens = (args.train_shards or math.inf) * args.shard_tokens
        splits.write_train(encoded(corpus.train(skip=splits.train.read), "train"), max_tokens)
    for name, tally in (("validation", splits.val), ("training", splits.train)):
        if not tally.kept:
            dropped = ", ".join(f"{count} {reason}" for reason, count in tally.dropped.items() if count)
            raise UserError(f"no {name} document is left ({dropped or 'none fits the shards'}). Check the inputs.")


def _stage(args: argparse.Namespace, corpus: Corpus, staging: Staging) -> None:
    path = _stage_tokenizer(args, corpus, staging)
    tokenizer = script().load_tokenizer(path)
    tokenizer = tokenizer.with_marker() if args.document_marker else tokenizer
    splits = Splits(staging, args.shard_tokens)
    _write_splits(args, corpus, splits, Job(path, decoder_for(path), tokenizer.bos_id, args.drop_repetitive), tokenizer)
    shards = {name: {"tokens": n, "sha256": hash_file(staging.folder / name)} for name, n in splits.finish().items()}
    facts = {name: getattr(tokenizer, name) for name in ("sha256", "vocab_size", "bos_id", "caseops")}
    manifest = {
        "tokenizer": {"file": path.name, **facts},
        "splits": {"val": splits.val.describe(0), "train": splits.train.describe(splits.val.read)},
        "shards": shards,
        "recipe": staging.recipe,
    }
    write_json(staging.folder / MANIFEST, DATASET_FORMAT, manifest)


def _is_built(args: argparse.Namespace, staging: Staging) -> bool:
    manifest = read_state(args.out / MANIFEST, DATASET_FORMAT)
    if manifest.get("recipe") != staging.recipe:
        return False
    files = {**manifest["shards"], manifest["tokenizer"]["file"]: manifest["tokenizer"]}
    return all((args.out / name).exists() and hash_file(args.out / name) == files[name]["sha256"] for name in files)


def _refuse_to_replace(args: argparse.Namespace, staging: Staging) -> None:
    tokenizer = args.out / _tokenizer_name(args)
    same_tokenizer = tokenizer.exists() and hash_file(tokenizer) == staging.recipe["tokenizer"]
    for path in (args.out / MANIFEST, *find_shards(args.out), *([] if same_tokenizer else [tokenizer])):
        if path.exists():
            raise UserError(
                f"{path} is from another build, or the data set is damaged. Pass --overwrite or choose another --out."
            )


def _build(args: argparse.Namespace, corpus: Corpus, staging: Staging) -> None:
    begun = staging.progress.get("recipe") == staging.recipe
    if not args.overwrite and not (begun and staging.is_whole()):
        if _is_built(args, staging):
            staging.clear()
            return note(f"{args.out} is up to date.")
        _refuse_to_replace(args, staging)
    staging.open()
    if not staging.is_whole():
        _stage(args, corpus, staging)
    staging.commit()


def _report(out: Path, manifest: Json) -> None:
    columns = ("kept", "tokens", "source_bytes", "decoded_bytes", "altered")
    rows = [
        [name, *(f"{split[column]:,}" for column in columns), *(f"{split['dropped'][why]:,}" for why in DROP_REASONS)]
        for name, split in manifest["splits"].items()
    ]
    print(format_table(["split", "documents", *columns[1:], *DROP_REASONS], rows))
    if any(split["altered"] for split in manifest["splits"].values()):
        print("altered: documents that this tokenizer does not give back byte for byte")
    print(f"Train on it with DATA_PATH={out}")


def _warn_of_growth(manifest: Json) -> None:
    val = manifest["splits"]["val"]
    if val["decoded_bytes"] > val["source_bytes"] * (1 + TOLERANCE) and not manifest["tokenizer"]["caseops"]:
        note(
            f"warning: this tokenizer turns {val['source_bytes']:,} validation bytes into {val['decoded_bytes']:,}. "
            "That would flatter the score, so the trainer will refuse it. Use a lossless tokenizer (--vocab-size)."
        )


def run(args: argparse.Namespace) -> int:
    _settle_split(args)
    corpus = Corpus(args)
    corpus.check()
    _check_tokenizer_options(args)
    with locked(args.out):
        _build(args, corpus, Staging(args.out, _recipe(args, corpus)))
    manifest = read_state(args.out / MANIFEST, DATASET_FORMAT)
    _warn_of_growth(manifest)
    if args.json:
        print_json(manifest)
    else:
        _report(args.out, manifest)
    return 0

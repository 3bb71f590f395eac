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

from golf import inside as gpt
from golf.console import format_table, print_json
from golf.data.build import options
from golf.data.build.corpus import Corpus
from golf.data.build.splits import DROP_REASONS, Splits, batches
from golf.data.build.staging import Staging, locked
from golf.data.filters import fingerprint, is_repetitive
from golf.data.layout import (
    DATASET_FORMAT,
    MANIFEST,
    TOLERANCE,
    Json,
    find_shards,
    hash_file,
    read_state,
    write_json,
)
from golf.data.progress import note
from golf.data.tokenizers import vocabulary
from golf.data.tokenizers.decode import TokenMonsterDecoder, decoder_for
from golf.data.tokenizers.encode import Encoded, Job
from golf.data.workers import mapper
from golf.errors import UserError
from golf.files import write_whole

NEW_TOKENIZER = "tokenizer.model"
NOT_IN_RECIPE = ("inputs", "val", "tokenizer", "out", "workers", "overwrite", "json")


add_arguments = options.add_arguments


def _recipe(args: argparse.Namespace, corpus: Corpus) -> Json:
    """All that decides the output, so that work is kept only if it would come out the same."""
    shaping = {name: value for name, value in vars(args).items() if name not in NOT_IN_RECIPE}
    return {"inputs": corpus.digest(), "tokenizer": args.tokenizer and hash_file(args.tokenizer), **shaping}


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
        write_whole(path, args.tokenizer.read_bytes() if args.tokenizer else _train_tokenizer(args, corpus))
    return path


def _fused(document: Encoded, space_id: int) -> Encoded:
    sizes = np.frombuffer(document.sizes, "<u2") if document.sizes else None
    tokens, sizes = gpt.fuse_case_tokens(np.frombuffer(document.tokens, "<u2"), space_id, sizes)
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
    tokenizer = gpt.load_tokenizer(path)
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
    options.settle_split(args)
    corpus = Corpus(args)
    corpus.check()
    options.check_tokenizer_options(args)
    with locked(args.out):
        _build(args, corpus, Staging(args.out, _recipe(args, corpus)))
    manifest = read_state(args.out / MANIFEST, DATASET_FORMAT)
    _warn_of_growth(manifest)
    if args.json:
        print_json(manifest)
    else:
        _report(args.out, manifest)
    return 0

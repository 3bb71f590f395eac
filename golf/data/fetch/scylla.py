"""The default recipe's data set. Nobody hosts it, so it is built from its vocabulary and the challenge's text."""

import argparse
import hashlib
import shutil
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

from golf import inside as gpt
from golf.data import layout
from golf.data.build import command as build
from golf.data.build.staging import WORK_FOLDER, locked
from golf.data.fetch.mirror import Mirror, Options
from golf.data.fetch.space import check_space
from golf.data.hosted import DEFAULT_TRAIN_SHARDS, RAW_TEXT, RAW_VAL_DOCS, VARIANTS
from golf.data.layout import DATASET_FORMAT, INCOMPLETE, MANIFEST, Json, hash_file, read_state
from golf.data.progress import note
from golf.data.tokenizers.decode import decoder_for
from golf.data.tokenizers.encode import Job
from golf.data.workers import mapper
from golf.errors import UserError, user_errors
from golf.files import write_whole

VOCABULARY = "candidate.vocab"
VOCABULARY_URL = (
    "https://raw.githubusercontent.com/openai/parameter-golf/8b148a090d683ccf4f7fb2b773a82f1e1cb0faa3/"
    f"records/track_10min_16mb/2026-03-31_Scylla_FullGPTQ_XSA11_FA3_0.9485/{VOCABULARY}"
)
VOCABULARY_SHA256 = "77c6df18138dfff97ca0d50070cf98955b51a538f6e35dc2224931b36ac6874a"
SHARD_TOKENS = 10**8
MOST_SHARDS = 225  # More than the text fills: its 45 GB at over two bytes a token.
TRIAL_TEXT = b"Hello"


def _provide_vocabulary(path: Path) -> None:
    if path.exists() and hash_file(path) == VOCABULARY_SHA256:
        return
    if path.exists():
        raise UserError(f"{path} is damaged, or is not Scylla's vocabulary. Move it away and run this again.")
    by_hand = f"Or save {VOCABULARY_URL} as {path}."
    try:
        with urllib.request.urlopen(VOCABULARY_URL, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise UserError(f"cannot fetch {VOCABULARY} ({error}). Check the network and run again. {by_hand}") from None
    if hashlib.sha256(content).hexdigest() != VOCABULARY_SHA256:
        raise UserError(f"what arrived as {VOCABULARY} has the wrong SHA-256. Check any proxy. {by_hand}")
    write_whole(path, content)


def _try_encoder(vocabulary: Path, out: Path) -> None:
    """Encode a word as the build will: in a worker, and from inside `out`, since the helper limits a path's length."""
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as folder:
        copy = Path(shutil.copy(vocabulary, folder))
        job = Job(copy, decoder_for(copy), bos_id=-1, find_repetitive=False)
        with mapper(job, 1, isolate=True) as encode:
            list(encode(iter([[TRIAL_TEXT]]), split="val"))


def _earlier_build(out: Path) -> Json:
    """The manifest of the Scylla set in `out`, if there is one. Any other data there is not ours to replace."""
    manifest = read_state(out / MANIFEST, DATASET_FORMAT)
    ours = {
        "tokenizer": VOCABULARY_SHA256,
        "val_docs": RAW_VAL_DOCS,
        "shard_tokens": SHARD_TOKENS,
        "document_marker": False,
        "drop_repetitive": False,
    }
    recipe = manifest.get("recipe") or {}
    if ours.items() <= recipe.items() and isinstance(recipe.get("train_shards", ""), int | None):
        return manifest
    being_moved_in = (out / WORK_FOLDER / MANIFEST).exists()
    if ((out / MANIFEST).exists() or layout.find_shards(out)) and not being_moved_in:
        raise UserError(
            f"{out} holds data that this command did not build, or a damaged {MANIFEST}. "
            "Move it, or choose another --data-dir."
        )
    return {}


def _is_sound(out: Path, manifest: Json, rehash: bool) -> bool:
    try:
        gpt.read_manifest(out, {path: gpt.shard_length(path) for path in layout.find_shards(out)})
    except user_errors():
        return False
    if (out / INCOMPLETE).exists():
        return False
    hashes = {out / manifest["tokenizer"]["file"]: VOCABULARY_SHA256}
    if rehash:
        hashes |= {out / name: shard.get("sha256", "") for name, shard in manifest["shards"].items()}
    return all(path.exists() and hash_file(path) == sha256 for path, sha256 in hashes.items())


def _bytes_to_build(out: Path, train_shards: int) -> int:
    shards = min(train_shards, MOST_SHARDS) + 1  # The validation split fits in one.
    written = sum(path.stat().st_size for path in layout.find_shards(out / WORK_FOLDER))
    return max(0, shards * (layout.HEADER_BYTES + 2 * SHARD_TOKENS) - written)


def _build(text: Path, vocabulary: Path, out: Path, train_shards: int, workers: int | None) -> None:
    words = [str(text.absolute()), f"--tokenizer={vocabulary}", f"--out={out}", "--overwrite"]
    words += [f"--train-shards={train_shards}", f"--shard-tokens={SHARD_TOKENS}"]
    words += [f"--workers={workers}"] if workers else []
    parser = argparse.ArgumentParser()
    build.add_arguments(parser)
    build.run(parser.parse_args(words))


def provide(data_dir: Path, train_shards: int | None, workers: int | None, rehash: bool) -> Path:
    """The data set's folder. All that could stop the build is tried before the hours of downloading."""
    if train_shards == 0:
        raise UserError("Scylla is built with at least one training shard. Give --train-shards 1 or more.")
    out = data_dir / "datasets" / gpt.SCYLLA
    wanted = train_shards or DEFAULT_TRAIN_SHARDS
    if earlier := _earlier_build(out):
        built = earlier["recipe"]["train_shards"] or MOST_SHARDS  # A build with no limit took all the text.
        if built >= min(wanted, MOST_SHARDS) and _is_sound(out, earlier, rehash):
            return out
        note(f"{out} is damaged or has fewer shards than asked for. It is replaced once the new build is whole.")
        wanted = max(wanted, built)
    vocabulary = data_dir / "tokenizers" / VOCABULARY
    raw = Mirror(VARIANTS["raw"], Options(data_dir))
    with locked(out):
        _provide_vocabulary(vocabulary)
        _try_encoder(vocabulary, out)
        check_space({raw.folder: raw.bytes_to_fetch(), out: _bytes_to_build(out, wanted)})
        raw.complete()
    _build(raw.folder / RAW_TEXT, vocabulary, out, wanted, workers)
    return out

"""Check anyone's data set for damaged shards, ids out of range, miscounted bytes, and leaked or repeated text.

Exits with 1 if any check fails.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np

from golf import inside as gpt
from golf.console import (
    FAULT,
    OK,
    UNCHECKED,
    WARNING,
    Finding,
    add_json_flag,
    format_table,
    has_fault,
    positive,
    print_json,
    whole_number,
)
from golf.data.audit import bytecount
from golf.data.audit.dataset import Dataset
from golf.data.audit.leaks import BLOCK, CHUNK, PASSAGE_WITH_MARKERS, PASSAGE_WITHOUT, Leak, LeakFinder
from golf.data.audit.repeats import find_repeats
from golf.data.layout import INCOMPLETE, TOLERANCE, Json, find_shards, hash_file
from golf.data.progress import progress
from golf.data.workers import usable_cores

MIN_SHARE_ALIKE = 0.96  # The challenge's models give over 0.99 on their own tokens, up to 0.91 on another's.
LARGE_SHARE = 0.1  # Of validation. Shared passages that add up to this are more than boilerplate.
SHOWN = 5  # Faults or notes of one check in the table; --json has them all.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data_path", type=Path, metavar="DATA_PATH", help="the folder of shards")
    add(
        "--tokenizer", type=Path, metavar="FILE", help="a .model or .vocab; default: the one that the trainer would use"
    )
    add("--meta", type=Path, metavar="FILE", help="a .meta.npz byte table to check")
    add(
        "--min-passage",
        type=whole_number(BLOCK),
        metavar="TOKENS",
        help="count every shared passage of this length as a leak; by default those of "
        f"{PASSAGE_WITH_MARKERS} tokens, or {PASSAGE_WITHOUT} where documents have no marker, get a warning",
    )
    add("--workers", type=positive, default=usable_cores(), metavar="N", help="default: every core")
    add_json_flag(parser)


def _check_shards(data: Dataset) -> Iterator[Finding]:
    tokens = {kind: [data.lengths[path] for path in data.sound(kind)] for kind in ("train", "val", "val_bytes")}
    notes = []
    faults = list(data.damage)
    faults += [f"no {kind} tokens to read" for kind in ("train", "val") if sum(tokens[kind]) < 2]
    if tokens["val_bytes"] and tokens["val_bytes"] != tokens["val"]:
        faults.append("the sidecars do not have one entry for each validation token")
    if data.tokenizer.caseops and not tokens["val_bytes"]:
        faults.append("the tokenizer is CaseOps, but there is no byte sidecar")
    if missing := gpt.missing_shards(find_shards(data.folder, "val")):
        notes.append(f"{missing[0]} is missing, so a score covers only part of the validation set")
    if (data.folder / INCOMPLETE).exists():
        faults.append(f"{INCOMPLETE} is present: a build or fetch did not finish")
    totals = {f"{kind}_tokens": sum(tokens[kind]) for kind in ("train", "val")}
    summary = (
        f"{len(data.lengths)} sound: {totals['train_tokens']:,} training, {totals['val_tokens']:,} validation tokens"
    )
    yield from (Finding("shards", FAULT, fault) for fault in faults)
    yield from (Finding("shards", WARNING, note) for note in notes)
    yield Finding("shards", OK, summary, totals)


def _listing_faults(data: Dataset, workers: int) -> Iterator[str]:
    listed, present = data.manifest["shards"], {path.name for path in find_shards(data.folder)}
    yield from (f"{name} is listed but missing" for name in sorted(listed.keys() - present))
    yield from (f"{name} is not listed" for name in sorted(present - listed.keys()))
    paths = [path for path in data.lengths if path.name in listed]
    with ThreadPoolExecutor(workers) as pool:
        for path, sha256 in zip(paths, pool.map(hash_file, paths)):
            if (sha256, data.lengths[path]) != (listed[path.name]["sha256"], listed[path.name]["tokens"]):
                yield f"{path.name} has changed since it was listed"


def _check_manifest(data: Dataset, workers: int) -> Iterator[Finding]:
    if not data.manifest:
        yield Finding("manifest", UNCHECKED, "none, so no hashes or document ranges to check")
        return
    faults = list(_listing_faults(data, workers))
    if data.manifest["tokenizer"]["sha256"] != data.tokenizer.sha256:
        faults.append(f"{data.tokenizer_path} is not the {data.manifest['tokenizer']['file']} that wrote these shards")
    val, train = (data.manifest["splits"][name].get("documents") for name in ("val", "train"))
    if val and train and max(val[0], train[0]) < min(val[1], train[1]):
        faults.append(f"validation documents {val} overlap training documents {train}")
    yield from (Finding("manifest", FAULT, fault) for fault in faults)
    if not faults:
        yield Finding("manifest", OK, "hashes, tokenizer and document ranges agree")


def _check_ids(data: Dataset) -> Iterator[Finding]:
    size = data.tokenizer.vocab_size
    highest = {path: int(gpt.read_shard(path).max(initial=0)) for path in data.sound("val") + data.sound("train")}
    top = max(highest.values(), default=0)
    figures = {"highest": top, "vocab_size": size}
    if top < size:
        yield Finding("ids", OK, f"highest {top} of {size}", figures)
    for path, found in highest.items():
        if found >= size:
            yield Finding("ids", FAULT, f"{path.name} has id {found}; the tokenizer has {size}", figures)


def _check_pairing(data: Dataset) -> Iterator[Finding]:
    """The trainer's own test."""
    sample = gpt.sample_shards({path: data.lengths[path] for path in data.sound("train")})
    verdict, evidence = gpt.judge_pairing(data.tokenizer, data.val, sample)
    figures = {"pairing": verdict}
    if verdict == "wrong":
        yield Finding("tokenizer", FAULT, f"another tokenizer wrote these shards: {evidence}", figures)
    elif verdict == "ok":
        yield Finding("tokenizer", OK, evidence, figures)
    elif data.manifest.get("tokenizer", {}).get("sha256") == data.tokenizer.sha256:
        yield Finding("tokenizer", OK, "the manifest names this file; the sample is too small to tell", figures)
    else:
        yield Finding("tokenizer", WARNING, f"nothing shows that it wrote these shards: {evidence}", figures)


def _check_encoding(data: Dataset) -> Iterator[Finding]:
    share = bytecount.share_encoded_alike(data)
    if share is None:  # TokenMonster would need its helper program.
        return
    line = f"{share:.1%} of sampled tokens come back when their text is encoded again"
    if share < MIN_SHARE_ALIKE:
        yield Finding("tokenizer", FAULT, f"only {line}: another tokenizer wrote these shards", {"share_alike": share})
    else:
        yield Finding("tokenizer", OK, line, {"share_alike": share})


def _describe_claim(claim: bytecount.Claim) -> str:
    line = f"{claim.source} claims {claim.claimed:,} for {claim.true:,} ({claim.factor - 1:+.2%})"
    return line if claim.ok else f"{line}: multiply a score that used it by {claim.factor:.4f}"


def _check_bytes(data: Dataset, meta: Path | None) -> Iterator[Finding]:
    decoded = bytecount.decoded_bytes(data)
    claims = bytecount.claims(data, decoded, meta)
    source = data.manifest.get("splits", {}).get("val", {}).get("source_bytes")
    if source and claims[0].claimed > source * (1 + TOLERANCE) and claims[0].ok:
        claims[0] = claims[0]._replace(true=source, ok=False)  # Normalising made the text longer than it was.
    summary = f"the validation targets decode to {decoded:,}" + (f"; the source text had {source:,}" if source else "")
    listed = [{**claim._asdict(), "factor": claim.factor} for claim in claims]
    figures = {"decoded": decoded, "source": source, "claims": listed}
    yield Finding("bytes", OK, summary, figures)
    for claim in claims:
        yield Finding("bytes", OK if claim.ok else FAULT, _describe_claim(claim))


def _pieces(data: Dataset) -> Iterator[tuple[int, int, np.ndarray]]:
    with progress("searching", " tokens", sum(data.lengths[path] for path in data.sound("train"))) as bar:
        # Twice a block of overlap, since fusing can halve it.
        for shard, offset, tokens in data.train_pieces(CHUNK, 2 * BLOCK + 2):
            yield shard, offset, data.fused(tokens)
            bar.update(min(CHUNK, len(tokens)))


def _describe_leak(data: Dataset, val: np.ndarray, leak: Leak, shard: str) -> str:
    opening = data.decode(val[leak.start : leak.start + BLOCK]).decode(errors="replace")[:40]
    return f"{leak.end - leak.start:,} validation tokens are in {shard} near token {leak.position:,}: {opening!a}"


def _share(leaks: list[Leak], val: np.ndarray) -> float:
    return sum(leak.end - leak.start for leak in leaks) / max(len(val), 1)


def _check_leaks(data: Dataset, min_passage: int | None, workers: int) -> Iterator[Finding]:
    val = data.fused(data.val)
    finder = LeakFinder(val, data.tokenizer.bos_id)
    finder.scan(_pieces(data), workers)
    found = list(finder.leaks(min_passage))
    all_count = min_passage or _share(found, val) >= LARGE_SHARE
    leaks = [leak for leak in found if leak.is_document or all_count]
    boilerplate = [leak for leak in found if not (leak.is_document or all_count)]
    shards = [path.name for path in data.sound("train")]
    shared = float(finder.found().sum() / max(len(finder.starts), 1))
    figures: Json = {"leaked_share": _share(leaks, val), "shared_share": shared}
    for key, listed in (("leaks", leaks), ("boilerplate", boilerplate)):
        figures[key] = [{**leak._asdict(), "shard": shards[leak.shard]} for leak in listed]
    line = f"{len(leaks):,} found, {_share(leaks, val):.2%} of validation"
    yield Finding("leaks", OK, f"{line}; {shared:.2%} of its {BLOCK}-token blocks are in training", figures)
    for leak in leaks:
        yield Finding("leaks", FAULT, _describe_leak(data, val, leak, shards[leak.shard]))
    for leak in boilerplate:
        yield Finding("leaks", WARNING, f"likely boilerplate: {_describe_leak(data, val, leak, shards[leak.shard])}")


def _copied_shards(data: Dataset) -> Iterator[str]:
    first_with: dict[str, Path] = {}
    for path in data.sound("val"):
        if (first := first_with.setdefault(hash_file(path), path)) != path:
            yield f"{first.name} and {path.name} are the same. Delete the copy"


def _describe_repeat(data: Dataset, leak: Leak) -> str:
    opening = data.decode(data.val[leak.start : leak.start + BLOCK]).decode(errors="replace")[:40]
    return f"{leak.end - leak.start:,} tokens from {leak.start:,} repeat those near {leak.position:,}: {opening!a}"


def _check_repeats(data: Dataset, workers: int) -> Iterator[Finding]:
    repeats = find_repeats(data.val, data.tokenizer.bos_id, workers)
    found = sorted([*repeats.faults, *repeats.harmless])
    figures = {"repeated_share": repeats.share, "repeats": [leak._asdict() for leak in found]}
    yield Finding("repeats", OK, f"{len(found):,} found, {repeats.share:.2%} of validation", figures)
    yield from (Finding("repeats", FAULT, copy) for copy in _copied_shards(data))
    yield from (Finding("repeats", FAULT, _describe_repeat(data, leak)) for leak in repeats.faults)
    yield from (Finding("repeats", WARNING, _describe_repeat(data, leak)) for leak in repeats.harmless)


def _checks(data: Dataset, args: argparse.Namespace) -> Iterator[Finding]:
    yield from _check_shards(data)
    yield from _check_manifest(data, args.workers)
    yield from _check_ids(data)
    if len(data.val) > 1 and data.val.max() < data.tokenizer.vocab_size:  # Otherwise a check above has failed.
        yield from _check_pairing(data)
        yield from _check_encoding(data)
        yield from _check_bytes(data, args.meta)
        yield from _check_leaks(data, args.min_passage, args.workers)
        yield from _check_repeats(data, args.workers)
    else:
        for check in ("tokenizer", "bytes", "leaks", "repeats"):
            yield Finding(check, UNCHECKED, "it needs sound validation shards with ids in range")


def _messages(findings: list[Finding], status: str) -> list[str]:
    return [finding.message for finding in findings if finding.status == status]


def _status(findings: list[Finding]) -> str:
    return next(status for status in (FAULT, WARNING, UNCHECKED, OK) if _messages(findings, status))


def _first_few(messages: list[str]) -> list[str]:
    return [*messages[:SHOWN], f"and {len(messages) - SHOWN:,} more"] if len(messages) > SHOWN else messages


def _rows(check: str, findings: list[Finding]) -> list[list[str]]:
    statuses = FAULT, WARNING, UNCHECKED, OK
    first, *rest = [line for status in statuses for line in _first_few(_messages(findings, status))]
    return [[check, _status(findings), first], *(["", "", line] for line in rest)]


def _result(findings: list[Finding]) -> Json:
    """`ok` says that the check found no fault, and `status` whether it ran."""
    figures = {name: value for finding in findings for name, value in finding.figures.items()}
    messages = {"faults": _messages(findings, FAULT), "warnings": _messages(findings, WARNING)}
    return {"ok": not has_fault(findings), "status": _status(findings), **messages, **figures}


def run(args: argparse.Namespace) -> int:
    findings = list(_checks(Dataset(args.data_path, args.tokenizer), args))
    by_check = {check: list(found) for check, found in groupby(findings, lambda finding: finding.check)}
    ok = not has_fault(findings)
    if args.json:
        print_json({"ok": ok, "checks": {check: _result(found) for check, found in by_check.items()}})
    else:
        rows = [row for check, found in by_check.items() for row in _rows(check, found)]
        print(format_table(["check", "verdict", "detail"], rows))
    return 0 if ok else 1

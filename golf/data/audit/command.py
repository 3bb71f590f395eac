"""Check anyone's data set for damaged shards, ids out of range, miscounted bytes and leaked validation text.

Exits with 1 if any check fails.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np

from golf.console import FAULT, OK, Finding, add_json_flag, format_table, has_fault, positive, print_json, whole_number
from golf.data.audit import bytecount
from golf.data.audit.dataset import Dataset
from golf.data.audit.leaks import BLOCK, CHUNK, PASSAGE_WITH_MARKERS, PASSAGE_WITHOUT, Leak, LeakFinder
from golf.data.layout import INCOMPLETE, TOLERANCE, Json, find_shards, hash_file
from golf.data.progress import progress
from golf.data.script import script
from golf.data.workers import usable_cores

MIN_SHARE_ALIKE = 0.96  # The challenge's models give over 0.99 on their own tokens, up to 0.91 on another's.
SHOWN = 5  # Faults of one check in the table; --json has them all.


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
        help=f"the shortest shared passage that is a leak; default: {PASSAGE_WITH_MARKERS}, "
        f"or {PASSAGE_WITHOUT} where documents have no marker",
    )
    add("--workers", type=positive, default=usable_cores(), metavar="N", help="default: every core")
    add_json_flag(parser)


def _check_shards(data: Dataset) -> Iterator[Finding]:
    tokens = {kind: [data.lengths[path] for path in data.sound(kind)] for kind in ("train", "val", "val_bytes")}
    faults = list(data.damage)
    faults += [f"no {kind} tokens to read" for kind in ("train", "val") if sum(tokens[kind]) < 2]
    if tokens["val_bytes"] and tokens["val_bytes"] != tokens["val"]:
        faults.append("the sidecars do not have one entry for each validation token")
    if data.tokenizer.caseops and not tokens["val_bytes"]:
        faults.append("the tokenizer is CaseOps, but there is no byte sidecar")
    if (data.folder / INCOMPLETE).exists():
        faults.append(f"{INCOMPLETE} is present: a build or fetch did not finish")
    totals = {f"{kind}_tokens": sum(tokens[kind]) for kind in ("train", "val")}
    summary = (
        f"{len(data.lengths)} sound: {totals['train_tokens']:,} training, {totals['val_tokens']:,} validation tokens"
    )
    yield from (Finding("shards", FAULT, fault) for fault in faults)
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
        yield Finding("manifest", OK, "none, so no hashes or document ranges to check")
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
    highest = {path: int(script().read_shard(path).max(initial=0)) for path in data.sound("val") + data.sound("train")}
    top = max(highest.values(), default=0)
    figures = {"highest": top, "vocab_size": size}
    if top < size:
        yield Finding("ids", OK, f"highest {top} of {size}", figures)
    for path, found in highest.items():
        if found >= size:
            yield Finding("ids", FAULT, f"{path.name} has id {found}; the tokenizer has {size}", figures)


def _check_tokenizer(data: Dataset) -> Iterator[Finding]:
    share = bytecount.share_encoded_alike(data)
    if share is None:
        yield Finding("tokenizer", OK, "TokenMonster text is not encoded again")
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


def _check_leaks(data: Dataset, min_passage: int | None, workers: int) -> Iterator[Finding]:
    val = data.fused(data.val)
    finder = LeakFinder(val, data.tokenizer.bos_id)
    finder.scan(_pieces(data), workers)
    leaks, shards = list(finder.leaks(min_passage)), [path.name for path in data.sound("train")]
    leaked = sum(leak.end - leak.start for leak in leaks) / max(len(val), 1)
    shared = finder.found().sum() / max(len(finder.starts), 1)
    line = f"{len(leaks):,} found, {leaked:.2%} of validation; {shared:.2%} of its {BLOCK}-token blocks are in training"
    listed = [{**leak._asdict(), "shard": shards[leak.shard]} for leak in leaks]
    yield Finding("leaks", OK, line, {"leaks": listed, "leaked_share": leaked, "shared_share": float(shared)})
    for leak in leaks:
        yield Finding("leaks", FAULT, _describe_leak(data, val, leak, shards[leak.shard]))


def _checks(data: Dataset, args: argparse.Namespace) -> Iterator[Finding]:
    yield from _check_shards(data)
    yield from _check_manifest(data, args.workers)
    yield from _check_ids(data)
    if len(data.val) > 1 and data.val.max() < data.tokenizer.vocab_size:  # Otherwise a check above has failed.
        yield from _check_tokenizer(data)
        yield from _check_bytes(data, args.meta)
        yield from _check_leaks(data, args.min_passage, args.workers)


def _messages(findings: list[Finding], status: str) -> list[str]:
    return [finding.message for finding in findings if finding.status == status]


def _rows(check: str, findings: list[Finding]) -> list[list[str]]:
    faults = _messages(findings, FAULT)
    more = [f"and {len(faults) - SHOWN:,} more"] if len(faults) > SHOWN else []
    first, *rest = [*faults[:SHOWN], *more, *_messages(findings, OK)]
    return [[check, FAULT if faults else OK, first], *(["", "", line] for line in rest)]


def _result(findings: list[Finding]) -> Json:
    figures = {name: value for finding in findings for name, value in finding.figures.items()}
    return {"ok": not has_fault(findings), "faults": _messages(findings, FAULT), **figures}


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

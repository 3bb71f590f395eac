"""One pass of a model behind stores of several sizes, kept on disk so that trials of learning need no model."""

import argparse
import hashlib
import inspect
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from golf import inside as gpt
from golf.bench import mixer_evidence
from golf.bench.mixer_evidence import Observed, Recorder
from golf.bench.mixer_subjects import Subject, load_subject
from golf.errors import UserError

VERSION = 1
STATE_COMPONENTS = 32
TOKEN_COMPONENTS = 7
LEARNING_KNOBS = ("mixer_lr", "mixer_width", "mixer_steps", "mixer_learn_at", "mixer_recent_stages")


class Recording(NamedTuple):
    """Its tables have a row for each target."""

    evaluation: str
    edges: Tensor
    targets: Tensor
    sizes: Tensor  # In bytes.
    counted: Tensor
    nats: Tensor  # The model's own.
    observed: dict[int, Observed]  # By the tokens that come before the text.
    # With these a network can adapt a model to the domain, which a store would otherwise get the credit for.
    state_features: Tensor  # [targets, any]
    token_features: Tensor  # [vocabulary, any]


def principal_components(rows: Tensor, count: int) -> Tensor:
    """Each has a deviation of a half, about as the mixer's other inputs do."""
    variances, directions = torch.linalg.eigh(rows.T.cov())
    scales = 0.5 / variances[-count:].clamp_min(1e-6 * variances[-1]).sqrt()
    return (rows - rows.mean(0)) @ (directions[:, -count:] * scales)


def domain_features(subject: Subject) -> tuple[Tensor, Tensor]:
    vocab_size = subject.job.cfg.vocab_size
    if subject.head is None:  # A model of ours has no domain to adapt to.
        return torch.zeros(len(subject.sizes), 0), torch.zeros(vocab_size, 0)
    states = principal_components(torch.cat(subject.states), STATE_COMPONENTS)
    embeddings = principal_components(subject.head.cpu(), TOKEN_COMPONENTS)
    counts = torch.from_numpy(subject.store).bincount(minlength=vocab_size)
    return states, torch.cat([embeddings, 0.25 * counts.log1p()[:, None] - 1.5], 1)


def plan_stores(subject: Subject, wanted: list[int] | None) -> dict[int, np.ndarray]:
    """The start of the store for each wanted number of tokens, in whole documents."""
    whole = len(subject.store)
    wanted = wanted or [math.ceil(whole / 64), math.ceil(whole / 8), whole]
    if max(wanted) > whole:
        raise UserError(f"the store has only {whole} tokens. Lower --store-tokens, or give more text.")
    edges = gpt.document_edges(np.r_[subject.store, 0], subject.bos_id)
    return {cut: subject.store[:cut] for cut in gpt.next_edges(edges, sorted(wanted))}


def record(args: argparse.Namespace) -> Recording:
    subject = load_subject(args)
    edges = gpt.document_edges(subject.tokens, subject.bos_id)
    if len(edges) < 3:
        raise UserError("the network learns from half of the documents and is tried on the others. Give two or more.")
    recorder = Recorder(subject.job, subject.tokens, edges, plan_stores(subject, args.store_tokens))
    subject.score(recorder)
    tables = edges, subject.tokens[1:].astype(int), subject.sizes, subject.counted
    starts, targets, sizes, counted = map(torch.from_numpy, tables)
    found = recorder.nats, recorder.observed, *domain_features(subject)
    return Recording(subject.evaluation, starts, targets, sizes, counted, *found)


def stamps(path: Path) -> list[tuple[str, int, int]]:
    files = sorted(file.resolve() for file in [path, *path.glob("*")] if file.is_file())
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def cache_path(args: argparse.Namespace) -> Path:
    """Named after all that the evidence depends on. How the network learns from it is no part of that."""
    options = {name: str(value) for name, value in vars(args).items() if name not in ("cache", "json")}
    knobs = {name: value for name, value in gpt.given_knobs(os.environ).items() if name not in LEARNING_KNOBS}
    paths = args.model, args.text, args.store, args.data or knobs.get("data_path")
    parts = gpt.Tallies, gpt.Matches, gpt.nominate, gpt.model_evidence, gpt.tally_features, gpt.match_features
    code = [inspect.getsource(part) for part in (*parts, mixer_evidence)]
    constants = gpt.DECAYS, gpt.DOCUMENT_ORDERS, gpt.STORE_ORDERS, gpt.MATCHES, gpt.HISTORY
    identity = VERSION, options, knobs, [stamps(Path(path)) for path in paths if path], code, constants
    return args.cache / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.pt"


def save(recording: Recording, path: Path) -> None:
    partial = path.with_suffix(".partial")  # It may be too large to go through memory again.
    observed = {size: tuple(tables) for size, tables in recording.observed.items()}
    try:
        with partial.open("wb") as file:
            torch.save(recording._asdict() | {"observed": observed}, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Recording:
    try:
        saved = torch.load(path, weights_only=True, mmap=True)
        return Recording(**saved | {"observed": {size: Observed(*parts) for size, parts in saved["observed"].items()}})
    except Exception as error:  # torch.load raises many kinds.
        raise UserError(f"{path} is damaged ({gpt.first_line(error)}). Delete it, and it is made again.") from None


def recording_for(args: argparse.Namespace) -> Recording:
    if not args.cache:
        return record(args)
    args.cache.mkdir(parents=True, exist_ok=True)
    path = cache_path(args)
    if not path.exists():
        save(record(args), path)
    return load(path)

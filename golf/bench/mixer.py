"""Measure what the count mixer gains on a model, beside a control that sees no counts.

  golf bench mixer logs/frontier_s1337/model.bin --data data/datasets/fineweb10B_sp1024
  MIXER_STORE=1 golf bench mixer distilbert/distilgpt2 --text val.jsonl
  golf bench mixer distilbert/distilgpt2 --text val.jsonl --store train.jsonl --cache cache

Both learn from nothing, in stream order, from one pass of the model. Gains are in bits per byte, with their standard
errors over documents. The MIXER_* variables apply, and for a model of ours EVAL_* and TTT_* too.

With --store, the text is scored behind stores of several sizes, which the model never reads. The network learns from
half of the documents behind each store in turn, and is tried on the others behind that store and all larger ones; then
the halves swap. The control is a mixer with no store. For a Hugging Face model, both are also told enough to adapt it
to the domain.
"""

import argparse
import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from golf import inside as gpt
from golf.bench.mixer_evidence import NO_STORE
from golf.bench.mixer_recording import Recording, recording_for
from golf.bench.mixer_replay import Pupil
from golf.bench.mixer_subjects import Subject, load_subject, mixer_job
from golf.bench.timing import report
from golf.console import add_json_flag, positive
from golf.data.build.inputs import FORMATS
from golf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model.bin or weights.pt, or a Hugging Face model's name or folder")
    parser.add_argument("--documents", type=positive, help="score only so many, from the start (default: all)")
    ours = parser.add_argument_group("for a model of ours")
    ours.add_argument("--data", type=Path, help="folder of shards (default: the recipe's)")
    ours.add_argument("--tokenizer", type=Path, help="its tokenizer (default: the data set's)")
    theirs = parser.add_argument_group("for a Hugging Face model")
    theirs.add_argument("--text", type=Path, help="the documents, in any form that `golf data build` reads")
    theirs.add_argument("--format", choices=FORMATS, help="of that file (default: told from its name)")
    theirs.add_argument("--text-field", help="the field of its records that holds the text")
    theirs.add_argument("--separator", help="the text between the documents of a plain text file")
    theirs.add_argument("--length", type=positive, default=1023, help="tokens kept of each document (default: 1023)")
    store = parser.add_argument_group("to fill the store from more text than is scored")
    store.add_argument("--store", type=Path, help="other documents like those of --text; for a model of ours, a shard")
    store.add_argument(
        "--store-tokens", type=positive, nargs="+", metavar="N", help="its sizes (default: 1/64, 1/8 and all of it)"
    )
    store.add_argument("--cache", type=Path, help="keep the model's pass in this folder, for trials of learning")
    add_json_flag(parser)


class Control(gpt.Mixer):
    """The same network and training, told only what the model says. All that it can do is calibrate."""

    def evidence_sizes(self) -> tuple[int, int]:
        return 2, 2

    def observe(self, log_p: Tensor, positions: np.ndarray) -> tuple[Tensor, gpt.Evidence]:
        candidates = log_p.topk(self.candidates, sorted=False).indices
        age = self.upload(positions - gpt.document_starts(self.edges, positions))
        return candidates, gpt.model_evidence(log_p, candidates, age)


class Comparison(gpt.Mixer):
    """A mixer that passes all it is given to a control too, and notes every loss."""

    def __init__(self, job: gpt.Job, tokens: np.ndarray, bos_id: int) -> None:
        edges = gpt.document_edges(tokens, bos_id)
        super().__init__(job, tokens[:-1], edges)
        self.control = Control(job, tokens[:-1], edges)
        self.targets = self.upload(tokens[1:].astype(int))
        self.nats = {
            name: torch.zeros(len(tokens) - 1, device=job.world.device) for name in ("model", "control", "mixer")
        }

    def correct(self, log_p: Tensor, positions: np.ndarray) -> Tensor:
        t = self.upload(positions)
        logits = {
            "model": log_p,
            "control": self.control.correct(log_p, positions),
            "mixer": super().correct(log_p, positions),
        }
        for name, nats in self.nats.items():
            nats[t] = F.cross_entropy(logits[name], self.targets[t], reduction="none")
        return logits["mixer"]

    def learn(self, stage: range, targets: np.ndarray) -> Iterator[None]:
        return (None for _ in zip(super().learn(stage, targets), self.control.learn(stage, targets), strict=True))


def ratio_and_error(nats: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Bits per byte from each document's nats and bytes, and the standard error of that ratio."""
    bits = nats / math.log(2)
    ratio = bits.sum() / sizes.sum()
    variance = len(bits) * np.var(bits - ratio * sizes, ddof=1)
    return float(ratio), float(math.sqrt(variance) / sizes.sum())


def compare(subject: Subject, mixer: Comparison) -> Iterator[gpt.Json]:
    def by_document(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * subject.counted, mixer.edges[:-1], dtype=float)

    sizes = by_document(subject.sizes)
    nats = {name: by_document(losses.cpu().numpy()) for name, losses in mixer.nats.items()}
    for name in nats:
        row: gpt.Json = {"scored_by": name, "bpb": round(ratio_and_error(nats[name], sizes)[0], 5)}
        for rival in ("model", "control"):
            gain, error = ratio_and_error(nats[rival] - nats[name], sizes)
            is_later = list(nats).index(name) > list(nats).index(rival)
            row[f"gain_over_{rival}"] = round(gain, 5) if is_later else None
            row[f"error_over_{rival}"] = round(error, 5) if is_later else None
        yield row


def held_out_gains(job: gpt.Job, recording: Recording) -> dict[tuple[int, int], np.ndarray]:
    """The nats saved on each target by a network that learned from the other half of the documents.

    By the store that it is tried behind, and the one, no larger, behind which it last learned.
    """
    stores = [size for size in recording.observed if size != NO_STORE]
    lengths = recording.edges.diff().numpy()
    is_odd = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    gains: dict[tuple[int, int], np.ndarray] = collections.defaultdict(lambda: np.zeros(len(is_odd)))
    for lessons, tried in itertools.permutations([np.flatnonzero(is_odd), np.flatnonzero(~is_odd)]):
        control = Pupil(job, recording, [NO_STORE] * len(stores), lessons)
        list(control.study())
        gains[NO_STORE, NO_STORE][tried] = control.gains(NO_STORE, tried)
        mixer = Pupil(job, recording, stores, lessons)
        for learned in mixer.study():
            for store in stores[stores.index(learned) :]:
                gains[store, learned][tried] = mixer.gains(store, tried)
    return dict(sorted(gains.items()))


def compare_stores(job: gpt.Job, recording: Recording) -> Iterator[gpt.Json]:
    def by_document(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * recording.counted.numpy(), recording.edges[:-1].numpy(), dtype=float)

    sizes = by_document(recording.sizes.numpy())
    model = by_document(recording.nats.numpy())
    gains = {key: by_document(gain) for key, gain in held_out_gains(job, recording).items()}
    smallest = min(store for store, _ in gains if store != NO_STORE)
    for (store, learned), gain in gains.items():
        rivals = {
            "model": 0,
            "control": gains[NO_STORE, NO_STORE] if store != NO_STORE else None,
            "stopping": gains[store, smallest] if learned > smallest else None,  # After the smallest store.
        }
        bpb = round(ratio_and_error(model - gain, sizes)[0], 5)
        row: gpt.Json = {"store": store, "learned_at": learned, "bpb": bpb}
        for name, rival in rivals.items():
            figures = [None, None] if rival is None else [round(x, 5) for x in ratio_and_error(gain - rival, sizes)]
            row[f"gain_over_{name}"], row[f"error_over_{name}"] = figures
        yield row


def mixer_settings(cfg: gpt.Config) -> gpt.Json:
    return {name: value for name, value in vars(cfg).items() if name.startswith("mixer_")}


def run_stores(args: argparse.Namespace) -> int:
    job = mixer_job()
    start = job.world.now()
    recording = recording_for(args)
    rows = list(compare_stores(job, recording))
    settings = mixer_settings(job.cfg)
    del settings["mixer_store"], settings["mixer_learn_at"]  # The stores take their place.
    figures = {
        "documents": len(recording.edges) - 1,
        "targets": int(recording.counted.sum()),
        "bytes": round(float(recording.sizes.sum())),
        "evaluation": recording.evaluation,
        "settings": settings | {"mixer_candidates": recording.observed[NO_STORE].candidates.size(1)},
        "seconds": round(job.world.now() - start, 1),
    }
    report(args, job.world, rows, **figures)
    return 0


def run(args: argparse.Namespace) -> int:
    if args.store:
        return run_stores(args)
    if args.store_tokens or args.cache:
        raise UserError("--store-tokens and --cache go with a store. Give --store FILE.")
    subject = load_subject(args)
    job = subject.job
    mixer = Comparison(job, subject.tokens, subject.bos_id)
    if not mixer.steps:
        raise UserError(
            f"the mixer would never learn: no document starts after target {min(job.cfg.mixer_learn_at)}. "
            "Give more documents, or lower MIXER_LEARN_AT."
        )
    start = job.world.now()
    subject.score(mixer)
    figures = {
        "documents": len(mixer.edges) - 1,
        "targets": int(subject.counted.sum()),
        "bytes": round(float(subject.sizes.sum())),
        "evaluation": subject.evaluation,
        "settings": mixer_settings(job.cfg),
        "seconds": round(job.world.now() - start, 1),
    }
    report(args, job.world, list(compare(subject, mixer)), **figures)
    return 0

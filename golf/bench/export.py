"""Compare export methods at equal real bytes, by KL divergence from the float model on held-out text.

  golf bench export logs/window_s1337/weights.pt --data data/datasets/fineweb10B_sp1024 --bits 3 3.5 4
  golf bench export distilgpt2 --data data/datasets/fineweb10B_sp1024

At each rate the records' method goes first and sets the bytes; int6 and trellis must then fit in them, header and all.
distilgpt2 comes from Hugging Face, reads the data set's text, and has only its block matrices exported.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from golf import inside as gpt
from golf.bench.records_method import export_like_records
from golf.bench.subjects import Subject, load_subject
from golf.bench.timing import local_job, report
from golf.console import add_json_flag, positive
from golf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a weights.pt, or the word distilgpt2")
    parser.add_argument("--data", type=Path, help="folder of shards (default: the recipe's)")
    parser.add_argument("--tokenizer", type=Path, help="its tokenizer (default: the data set's)")
    parser.add_argument("--bits", type=float, nargs="+", default=[3.5], help="rates to try, per weight (default: 3.5)")
    parser.add_argument("--blocks-only", action="store_true", help="keep all but the block matrices exact")
    calibration = gpt.Config.gptq_calibration_batches
    parser.add_argument("--calibration-batches", type=positive, default=calibration, help="of about 1,024 tokens each")
    parser.add_argument("--held-out-batches", type=positive, default=32, help="likewise (default: 32)")
    add_json_flag(parser)


class Judge:
    """KL divergence in nats a token from the subject as it was when this was made."""

    @torch.no_grad()
    def __init__(self, subject: Subject) -> None:
        self.subject, self.live = subject, {name: weight.detach() for name, weight in subject.weights.items()}
        self.exact = {name: weight.clone() for name, weight in self.live.items()}
        self.reference = [subject.logits(tokens).log_softmax(-1) for tokens in subject.held_out]

    @torch.no_grad()
    def divergence(self, weights: gpt.Weights) -> float:
        gpt.set_weights(self.live, weights)
        pairs = zip(self.reference, self.subject.held_out)
        parts = [(p.exp() * (p - self.subject.logits(x).log_softmax(-1))).sum(-1).mean() for p, x in pairs]
        gpt.set_weights(self.live, self.exact)
        return torch.stack(parts).mean().item()


def export_ours(
    method: str, weights: gpt.Weights, levels: gpt.Levels, curvature: gpt.Curvature, budget: int
) -> tuple[gpt.Weights, int]:
    """Through the real file, so that the bytes and the decoded weights are those that a run would have."""
    job = local_job({"EXPORT": method, "ARTIFACT_BYTES": str(budget)})
    artifact, _ = gpt.Exporter(job, weights, levels, dict(curvature), {}).export(budget)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.bin")).write_bytes(artifact)
        return gpt.read_artifact(path)["weights"], len(artifact)


def compare(subject: Subject, rates: list[float]) -> Iterator[gpt.Json]:
    judge, levels = Judge(subject), subject.levels
    matrices = {name: weight for name, weight in subject.weights.items() if levels[name]}
    inputs = gpt.input_curvature(subject.layers, subject.calibration_logits())
    gradients = gpt.gradient_curvature(matrices, gpt.sampled_losses(subject.calibration_logits(), 0), subject.tables)
    blocks = {name: sides for name, sides in inputs.items() if levels[name] == gpt.INT6_LEVELS}
    count = sum(weight.numel() for weight in judge.exact.values())
    for bits in rates:
        exports = {"records": export_like_records(judge.exact, levels, inputs, bits, clamp=True)}
        exports["records, no clamp"] = export_like_records(judge.exact, levels, inputs, bits, clamp=False)
        for method, curvature in (("int6", blocks), ("trellis", gradients)):
            exports[method] = export_ours(method, judge.exact, levels, curvature, exports["records"][1])
        kl = {method: judge.divergence(weights) for method, (weights, _) in exports.items()}
        for method, (_, size) in exports.items():
            yield {
                "method": method,
                "bytes": size,
                "bits_per_weight": round(8 * size / count, 3),
                "kl": float(f"{kl[method]:.4g}"),
                "over_records": round(kl[method] / kl["records"], 3),
                "over_no_clamp": round(kl[method] / kl["records, no clamp"], 3),
            }


def run(args: argparse.Namespace) -> int:
    if not all(2 <= bits <= 6 for bits in args.bits):
        raise UserError("--bits takes rates from 2 to 6.")
    world = local_job({}).world
    report(args, world, list(compare(load_subject(args, world.device), args.bits)))
    return 0

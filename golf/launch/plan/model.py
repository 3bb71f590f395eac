"""A model's parameters by part, and the room that the size cap leaves them."""

from collections import Counter
from types import ModuleType
from typing import Any

Json = dict[str, Any]
SMALL_TENSORS = "scales, gains and gates"


def part_of(name: str) -> str:
    """The script's own name for the module, with the layers together: blocks.3.attn.q.weight is in blocks.attn."""
    modules = [word for word in name.split(".") if not word.isdecimal() and word != "weight"]
    return ".".join(modules[:2])


def parameters_by_part(script: ModuleType, model: Any) -> list[Json]:
    """Largest first. A tied matrix counts once, and a training-only weight is not `saved`."""
    counts: Counter[tuple[str, bool]] = Counter()
    for name, declared in script.declarations(model, model.cfg).items():
        part = SMALL_TENSORS if declared.role == "scalar" else part_of(name)
        counts[part, not declared.training_only] += declared.weight.numel()
    return [{"part": part, "parameters": count, "saved": saved} for (part, saved), count in counts.most_common()]


def size_plan(script: ModuleType, model: Any, code_bytes: int, packed: bool) -> Json:
    cfg = model.cfg
    budget = cfg.artifact_bytes - code_bytes
    least = code_bytes + script.smallest_artifact(model)
    return {
        "export": cfg.export,
        "artifact_bytes": cfg.artifact_bytes,
        "bytes_code": code_bytes,
        "packed": packed,
        "bytes_for_model": budget,
        "bits_per_weight": script.bits_per_weight(model, budget),
        "least_artifact_bytes": least,
        "fits": least <= cfg.artifact_bytes,
    }

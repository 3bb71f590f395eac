"""A model's parameters by part, and the room that the size cap leaves them."""

import zlib
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from golf.script.frozen import Script

Json = dict[str, Any]
SMALL_TENSORS = "scales, gains and gates"
PACKED_OVER_DEFLATED = 0.56  # Within 2% for this script and for the last release's.


def part_of(name: str) -> str:
    """The script's own name for the module, with the layers together: blocks.3.attn.q.weight is in blocks.attn."""
    modules = [word for word in name.split(".") if not word.isdecimal() and word != "weight"]
    return ".".join(modules[:2])


def parameters_by_part(script: ModuleType, model: Any) -> list[Json]:
    """Largest first. A tied matrix counts once, and a training-only weight is not `saved`."""
    counts: Counter[tuple[str, bool]] = Counter()
    for name, declared in script.declarations(model, model.cfg).items():
        part = SMALL_TENSORS if declared.role.endswith("scalar") else part_of(name)
        counts[part, not declared.training_only] += declared.weight.numel()
    return [{"part": part, "parameters": count, "saved": saved} for (part, saved), count in counts.most_common()]


def size_plan(script: ModuleType, model: Any, file: Script) -> Json:
    """Packing takes seconds, so a script that no run has packed yet is given an estimate."""
    cfg = model.cfg
    out_dir = Path(cfg.out_dir)
    is_exact = not file.packed or file.frozen_path(out_dir).exists()
    code_bytes = (
        len(file.code(out_dir)) if is_exact else round(PACKED_OVER_DEFLATED * len(zlib.compress(file.source, 9)))
    )
    budget = cfg.artifact_bytes - code_bytes
    least = code_bytes + script.smallest_artifact(model)
    return {
        "export": cfg.export,
        "artifact_bytes": cfg.artifact_bytes,
        "bytes_code": code_bytes,
        "bytes_code_is_exact": is_exact,
        "packed": file.packed,
        "bytes_for_model": budget,
        "bits_per_weight": script.bits_per_weight(model, budget),
        "least_artifact_bytes": least,
        "fits": least <= cfg.artifact_bytes,
    }

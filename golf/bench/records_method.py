"""The export of the leaderboard's top entries, as a peer: GPTQ on a step of k deviations a row, then Brotli.

It leaves out their low-rank correction and their row-sorting ZPAQ pipeline, which saves about 2% of the bytes.
"""

import math

import numpy as np
import torch
from torch import Tensor

from golf import inside as gpt
from golf.errors import require

THEIR_BITS = 3.5  # What their settings below come to, per weight.


def _grid(name: str, in_block: bool, bits: float) -> tuple[int, float]:
    """The largest level and the step in row deviations. Above their rate the levels grow, so as to clip no more."""
    levels, sigmas = (31, 11.5 if ".mlp." in name else 13.0) if in_block else (63, 14.0)
    growth = 2 ** max(0, math.ceil(bits - THEIR_BITS))
    return (levels + 1) * growth - 1, sigmas / levels * 2 ** (THEIR_BITS - bits)


def _byte_planes(values: np.ndarray) -> bytes:
    return np.ascontiguousarray(values).reshape(-1, 1).view(np.uint8).T.tobytes()


def export_like_records(
    weights: gpt.Weights, kinds: gpt.Levels, curvature: gpt.Curvature, bits: float, clamp: bool
) -> tuple[gpt.Weights, int]:
    """The weights as they would be loaded, and the bytes that they take."""
    restored: dict[str, Tensor] = {}
    small, large = [], []
    for name, weight in weights.items():
        if kinds[name] == gpt.FLOAT16:
            restored[name] = weight.half().float()
            small.append(_byte_planes(weight.half().cpu().numpy()))
            continue
        levels, spacing = _grid(name, kinds[name] == gpt.INT6_LEVELS, bits)
        steps = (spacing * weight.std(1, keepdim=True)).clamp_min(1e-7).half()
        codes = gpt.RowCoder(weight, curvature.get(name), levels if clamp else 2**15 - 1).codes_on(steps.float())
        restored[name] = codes * steps.float()
        small.append(_byte_planes(steps.cpu().numpy()))
        # A code past a byte's range is rare, so it is escaped rather than widening all the others.
        wide = codes.abs() > 127
        small.append(_byte_planes(codes[wide].to(torch.int16).cpu().numpy()))
        large.append(codes.masked_fill(wide, -128).to(torch.int8).cpu().numpy().tobytes())
    return restored, len(require("brotli", "bench").compress(b"".join(small + large), quality=11))

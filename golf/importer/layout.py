"""Where the starter and the record keep each weight, and the shape of the model that their tensors make.

The starter gives each block its own matrices. The record stacks the matrices of all blocks in four banks.
"""

import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from golf.errors import UserError
from golf.importer.checkpoint import TABLE, Tensors, listed


class Matrix(NamedTuple):
    own: str  # Its name in the starter's block.
    bank: str
    half: int  # Of n blocks, block i has row half * n + i of the bank.


MATRICES = {
    "attn.q": Matrix("attn.c_q", "qo_bank", 0),
    "attn.k": Matrix("attn.c_k", "kv_bank", 0),
    "attn.v": Matrix("attn.c_v", "kv_bank", 1),
    "attn.out": Matrix("attn.proj", "qo_bank", 1),
    "mlp.up": Matrix("mlp.fc", "mlp_up_bank", 0),
    "mlp.down": Matrix("mlp.proj", "mlp_down_bank", 0),
}
HEAD = "lm_head.weight"
CAPS = ("softcap_pos", "softcap_neg")
LANES = ("parallel_resid_lambdas", "parallel_post_lambdas")
SMEAR = ("smear_lambda", "smear_gate.weight")


class Layout:
    """A checkpoint whose every tensor has a place, and which lacks none."""

    def __init__(self, tensors: Tensors, path: Path) -> None:
        self.tensors = tensors
        self.path = path
        self.is_banked = self.has(*(matrix.bank for matrix in MATRICES.values()))
        blocks = (re.match(r"blocks\.(\d{1,3})\.", name) for name in tensors)
        self.layers = 1 + max((int(block[1]) for block in blocks if block), default=0)
        self.width = self._size(-1, "blocks.N.attn_scale")
        self.heads = self._size(-1, "blocks.N.attn.q_gain")
        self.kv_width = self._size(-2, "kv_bank" if self.is_banked else "blocks.N.attn.c_k.weight")
        self.mlp_width = self._size(-2, "mlp_up_bank" if self.is_banked else "blocks.N.mlp.fc.weight")
        self.vocab_size = self._size(-2, TABLE)
        self.skips = self._size(-2, "skip_weights")
        self.has_gates = any(name.endswith(".attn_gate_w") for name in tensors)
        self.gate_window = 0
        if self.has_gates or self.has(*SMEAR):
            self.gate_window = self._size(-1, "blocks.N.attn.attn_gate_w" if self.has_gates else SMEAR[1])
        self._check()

    def has(self, *names: str) -> bool:
        return any(name in self.tensors for name in names)

    def _size(self, axis: int, pattern: str) -> int:
        """What most blocks say, so that the tensor which is blamed is the odd one."""
        names = [pattern.replace(".N.", f".{layer}.") for layer in range(self.layers)]
        shapes = [self.tensors[name].shape for name in names if name in self.tensors]
        if not shapes:
            raise UserError(f"{self.path} lacks {names[0]}. Give a whole state dict of the starter or of the record.")
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        size = statistics.mode(sizes or [-1])
        if size < (pattern != "skip_weights"):  # A model of one block has no skips.
            raise UserError(f"{self.path}: {names[0]} has the shape {list(shapes[0])}, which no such model has.")
        return size

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The tensors that a model of these sizes has. One tensor of an optional part calls for all of them."""
        width = self.width
        inward = {"attn.k": self.kv_width, "attn.v": self.kv_width, "mlp.up": self.mlp_width}
        for ours, matrix in MATRICES.items():
            shape = (inward.get(ours, width), self.mlp_width if ours == "mlp.down" else width)
            if self.is_banked:
                halves = sum(other.bank == matrix.bank for other in MATRICES.values())
                yield matrix.bank, (halves * self.layers, *shape)
            else:
                yield from ((f"blocks.{layer}.{matrix.own}.weight", shape) for layer in range(self.layers))
        block = {"attn_scale": (width,), "mlp_scale": (width,), "resid_mix": (2, width), "attn.q_gain": (self.heads,)}
        if self.has_gates:
            block["attn.attn_gate_w"] = (self.heads, self.gate_window)
        yield from ((f"blocks.{layer}.{name}", shape) for layer in range(self.layers) for name, shape in block.items())
        yield TABLE, (self.vocab_size, width)
        yield "skip_weights", (self.skips, width)
        optional: list[dict[str, tuple[int, ...]]] = [
            {HEAD: (self.vocab_size, width)},
            {"skip_gates": (self.skips, width)},
            {SMEAR[0]: (1,), SMEAR[1]: (1, self.gate_window)},
            {LANES[0]: (self.layers, 2), LANES[1]: (self.layers, 2, 2)},
            dict.fromkeys(CAPS, ()),
        ]
        for part in optional:
            if self.has(*part):
                yield from part.items()

    def _check(self) -> None:
        wanted = dict(self._shapes())
        if strays := [name for name in self.tensors if name not in wanted]:
            raise UserError(
                f"{self.path} holds {listed(strays)}, for which there is no place. "
                "Only the parts of the starter and of the record can be imported."
            )
        if missing := [name for name in wanted if name not in self.tensors]:
            raise UserError(f"{self.path} lacks {listed(missing)}. Give the model's whole state dict.")
        odd = [name for name, shape in wanted.items() if self.tensors[name].shape != shape]
        if odd:
            faults = [f"{name} is {list(self.tensors[name].shape)}, not {list(wanted[name])}" for name in odd]
            raise UserError(f"the tensors of {self.path} do not make one model: {listed(faults, 4, '; ')}.")
        if self.width % self.heads or self.kv_width % (self.width // self.heads):
            raise UserError(
                f"{self.path}: q_gain has {self.heads} heads, which do not fit queries of {self.width} dims "
                f"and keys of {self.kv_width}."
            )

    @property
    def is_tied(self) -> bool:
        """A script that ties by sharing the parameter saves the table under both names."""
        return not self.has(HEAD) or torch.equal(self.tensors[HEAD], self.tensors[TABLE])

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.tensors.items() if name != HEAD or not self.is_tied)

    def knobs(self) -> dict[str, Any]:
        """Those that the tensors decide."""
        mlp_mult = self.mlp_width / self.width
        if int(mlp_mult * self.width) < self.mlp_width:  # The script rounds the product down.
            mlp_mult = math.nextafter(mlp_mult, math.inf)
        knobs = {
            "vocab_size": self.vocab_size,
            "num_layers": self.layers,
            "model_dim": self.width,
            "num_heads": self.heads,
            "num_kv_heads": self.kv_width * self.heads // self.width,
            "mlp_mult": mlp_mult,
            "tie_embeddings": self.is_tied,
            "skip_gates_enabled": self.has("skip_gates"),
            "smear_gate_enabled": self.has(*SMEAR),
            "sparse_attn_gate_enabled": self.has_gates,
        }
        if self.gate_window:
            knobs["gate_window"] = self.gate_window
        if not self.has(*LANES):
            knobs["parallel_start_layer"] = 0
        return knobs

    def _block(self, layer: int, with_lanes: bool) -> Tensors:
        prefix = f"blocks.{layer}."
        own = {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}
        block = {name: own[name] for name in ("attn_scale", "mlp_scale")}
        block["keep"], block["inject"] = own["resid_mix"]
        block["attn.q_gain"] = own["attn.q_gain"][:, None]
        for ours, matrix in MATRICES.items():
            if self.is_banked:
                block[f"{ours}.weight"] = self.tensors[matrix.bank][matrix.half * self.layers + layer]
            else:
                block[f"{ours}.weight"] = own[f"{matrix.own}.weight"]
        if self.has_gates:
            block["attn.gate"] = own["attn.attn_gate_w"]
        if with_lanes:
            kept, taken = (self.tensors[name][layer] for name in LANES)  # [lane] and [attention or MLP, lane].
            block["lanes"] = torch.cat([kept[None], taken]).T.flatten()
        return {prefix + name: tensor for name, tensor in block.items()}

    def weights(self, with_lanes: bool) -> Tensors:
        """Under our names. The record saves its lanes' weights even if no layer is parallel."""
        weights = {name: self.tensors[name] for name in ("skip_weights", "skip_gates") if self.has(name)}
        weights["embed.table.weight"] = self.tensors[TABLE]
        if not self.is_tied:
            weights["head.weight"] = self.tensors[HEAD]
        if self.has(*SMEAR):
            weights["embed.smear_gate"] = torch.cat([self.tensors[name].flatten() for name in SMEAR])
        for layer in range(self.layers):
            weights |= self._block(layer, with_lanes)
        return {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}

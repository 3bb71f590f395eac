"""Another script's final_model.pt as named float32 tensors. Nothing in the file is run."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from golf.errors import UserError

Tensors = dict[str, torch.Tensor]

WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")  # DistributedDataParallel's and compile's.
TABLE = "tok_emb.weight"
GIVE_FLOATS = "Give the final_model.pt that the script saves before it quantises."


def listed(names: Sequence[str], most: int = 8, separator: str = ", ") -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(4) == b"GOLF":
            raise UserError(f"{path} is a model.bin of this project, and needs no import. Give it as START_FROM.")
        file.seek(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About the pickle protocol of files that are refused anyway.
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The parser raises all kinds on a file that is not its own.
            pickled = re.search(r"GLOBAL ([\w.]+)", str(error))
    if pickled:
        raise UserError(
            f"{path} holds a pickled {pickled[1]}, and golf runs no pickled code. "
            "Save the tensors alone, with torch.save(model.state_dict(), ...)."
        )
    if path.suffix == ".ptz":
        raise UserError(f"{path} is a compressed artifact, whose weights are already rounded. {GIVE_FLOATS}")
    raise UserError(f"{path} is damaged or compressed, or torch.save did not write it. {GIVE_FLOATS}")


def _has_table(saved: object) -> bool:
    return isinstance(saved, Mapping) and any(WRAPPERS.sub("", str(name)) == TABLE for name in saved)


def _state_dict(saved: Any, path: Path) -> Mapping[Any, Any]:
    """The file's own, or the one that it holds beside an optimiser's state and the like."""
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a state dict. {GIVE_FLOATS}")
    if str(saved.get("format")).startswith("golf-"):
        advice = "Give it as START_FROM." if saved["format"] == "golf-weights" else "RESUME=1 goes on from it."
        raise UserError(f"{path} is a file of this project, and needs no import. {advice}")
    if "__quant_format__" in saved or set(saved) == {"w", "m"}:  # The starter's artifact and the record's, unpacked.
        raise UserError(f"{path} holds quantised weights. {GIVE_FLOATS}")
    if _has_table(saved):
        return saved
    models = [key for key, value in saved.items() if _has_table(value)]
    if len(models) > 1:
        raise UserError(
            f"{path} holds several models: {listed([*map(str, models)])}. Save the one that you want alone."
        )
    if not models:
        found = listed([*map(str, saved)]) or "nothing"
        raise UserError(f"{path} has no {TABLE}, so it is neither the starter's nor the record's. It holds {found}.")
    return saved[models[0]]


def _is_plain_floats(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_floating_point() and value.layout == torch.strided and not value.is_meta


def read_checkpoint(path: Path) -> Tensors:
    tensors = {}
    for saved_name, value in _state_dict(_load(path), path).items():
        name = WRAPPERS.sub("", str(saved_name))
        if name in tensors:
            raise UserError(f"{path} holds {name} twice, once as {saved_name}. Save one model alone.")
        if not _is_plain_floats(value):
            raise UserError(f"{path}: {name} is not a tensor of floats. {GIVE_FLOATS}")
        tensors[name] = value.detach().float()
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"{path} has NaN or infinity in {listed(broken)}. Give the file of a run that did not diverge.")
    return tensors

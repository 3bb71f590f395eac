"""The hosted data sets: where each lives, and what its own manifest says about it."""

import json
import tempfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from golf.data import hub
from golf.data.manifest import Json
from golf.errors import UserError

RAW_TEXT, RAW_VAL_DOCS = "docs_selected.jsonl", 50_000


class Variant(NamedTuple):
    repo: str
    dataset: str | None  # None for the raw text.
    has_sidecar: bool = False


VARIANTS = {
    "sp1024": Variant("willdepueoai/parameter-golf", "fineweb10B_sp1024"),
    "sp4096": Variant("kevclark/parameter-golf", "fineweb10B_sp4096"),
    "sp8192": Variant("kevclark/parameter-golf", "fineweb10B_sp8192"),
    "caseops": Variant(
        "romeerp/parameter-golf-caseops-v1", "fineweb10B_sp8192_lossless_caps_caseops_v1_reserved", has_sidecar=True
    ),
    "raw": Variant("willdepueoai/parameter-golf", None),
}


def find_variant(name: str) -> Variant:
    if name.lower() in VARIANTS:
        return VARIANTS[name.lower()]
    hint = " Scylla is not hosted: fetch raw and use `golf data build`." if "scylla" in name.lower() else ""
    raise UserError(f'there is no variant "{name}". The variants are {", ".join(VARIANTS)}.{hint}')


def _summarize(manifest: Json, variant: Variant) -> Json:
    datasets = {dataset["name"]: dataset for dataset in manifest["datasets"]}
    if variant.dataset not in datasets:
        raise UserError(f"{variant.repo} no longer hosts {variant.dataset}. It has: {', '.join(datasets)}.")
    dataset = datasets[variant.dataset]
    tokenizer = {entry["name"]: entry for entry in manifest["tokenizers"]}[dataset["tokenizer_name"]]
    counts = {name: int(dataset["stats"][name]) for name in ("files_train", "files_val", "docs_val", "docs_train")}
    return {"tokenizer": PurePosixPath(tokenizer["model_path"]).name, **counts}


def read_listing(variant: Variant) -> Json:
    """The tokenizer's name and the counts of files and documents, with the commit at which they hold."""
    remote = hub.look_up(variant.repo, "datasets/manifest.json")
    with tempfile.TemporaryDirectory() as folder:
        hub.download(remote, path := Path(folder, "manifest.json"))
        try:
            return {"commit": remote.commit, **_summarize(json.loads(path.read_bytes()), variant)}
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"cannot understand the manifest of {variant.repo} ({error!r}). Update golf.") from None

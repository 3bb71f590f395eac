"""The hosted data sets, and where each lives. Builds and run.sh read this, so it imports no hub library."""

from typing import NamedTuple

from golf.errors import UserError

DEFAULT_TRAIN_SHARDS = 80  # 8 billion tokens, the challenge's default.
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
HOSTED = {variant.dataset: name for name, variant in VARIANTS.items() if variant.dataset}  # By folder name.


def find_variant(name: str) -> Variant:
    if name.lower() not in VARIANTS:
        raise UserError(f'there is no variant "{name}". The variants are {", ".join(VARIANTS)}, scylla.')
    return VARIANTS[name.lower()]

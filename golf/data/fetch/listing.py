"""What a hosted data set's own manifest says about it."""

import json
import tempfile
from pathlib import Path, PurePosixPath

from golf.data.fetch import hub
from golf.data.hosted import Variant
from golf.data.layout import Json
from golf.errors import UserError

LISTING = "datasets/manifest.json"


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
    remote = hub.look_up(variant.repo, LISTING)
    with tempfile.TemporaryDirectory() as folder:
        hub.download(remote, path := Path(folder, "manifest.json"))
        try:
            return {"commit": remote.commit, **_summarize(json.loads(path.read_bytes()), variant)}
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"cannot understand the manifest of {variant.repo} ({error!r}). Update golf.") from None

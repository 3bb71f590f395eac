"""The data set and the tokenizer of an imported model. A weights.pt names its tokenizer by hash, so it must be here."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from golf import inside as gpt
from golf.data.hosted import HOSTED
from golf.data.layout import DATASET_FORMAT, MANIFEST, read_state
from golf.errors import UserError, user_errors
from golf.places import golf_command

PATHS = ("DATA_PATH", "TOKENIZER_PATH")


class Data(NamedTuple):
    folder: Path  # It may not be there yet.
    tokenizer_path: Path
    tokenizer: gpt.Tokenizer
    is_assumed: bool  # Neither the user nor the log named it.


def how_to_get(folder: Path) -> str:
    fetch = f"Run `{golf_command('data', 'fetch', HOSTED[folder.name])}`, or add" if folder.name in HOSTED else "Add"
    return f"{fetch} DATA_PATH=FOLDER"


def _logged_paths(logged: Mapping[str, str]) -> dict[str, str]:
    """Those that hold here too, as they do in the folder where the run was started."""
    shards = logged.get("VAL_FILES") or logged.get("PATTERN")
    paths = {"DATA_PATH": shards and str(Path(shards).parent), "TOKENIZER_PATH": logged.get("TOKENIZER_PATH")}
    return {name: path for name, path in paths.items() if path and Path(path).exists()}


def _is_caseops(variables: Mapping[str, str]) -> bool | None:
    """CaseOps and plain SP8192 have the same number of ids, so the tensors cannot tell."""
    if "CASEOPS_ENABLED" in variables:
        return variables["CASEOPS_ENABLED"] == "1"
    return False if variables.get("TOKENIZER_PATH", "").endswith("fineweb_8192_bpe.model") else None


def find_data(cfg: gpt.Config, given: Mapping[str, str], logged: Mapping[str, str]) -> Data:
    paths = {name: given[name] for name in PATHS if given.get(name)} or _logged_paths(logged)
    caseops = _is_caseops({**logged, **{name: value for name, value in given.items() if name not in PATHS}})
    recipe = cfg.recipe if caseops is None else "frontier" if caseops else "baseline"
    cfg = replace(cfg, recipe=recipe, **gpt.given_knobs(paths))
    folder = gpt.find_data(cfg)
    manifest = read_state(folder / MANIFEST, DATASET_FORMAT)
    try:
        path = gpt.find_tokenizer(cfg, folder, manifest)
    except user_errors():
        raise UserError(f"found no tokenizer for {folder}. {how_to_get(folder)} or TOKENIZER_PATH=FILE.") from None
    tokenizer = gpt.load_tokenizer(path)
    if path.suffix == ".vocab" and cfg.vocab_size == tokenizer.vocab_size + 1:
        tokenizer = tokenizer.with_marker()
    advice = "Name the data that it was trained on, with DATA_PATH or TOKENIZER_PATH."
    if tokenizer.vocab_size != cfg.vocab_size:
        raise UserError(f"the model has {cfg.vocab_size} ids, but {path} has {tokenizer.vocab_size}. {advice}")
    if caseops not in (None, tokenizer.caseops):
        fault = "CaseOps tokens, but {} is plain" if caseops else "plain tokens, but {} is CaseOps"
        raise UserError(f"the model was trained on {fault.format(path)}. {advice}")
    is_named = bool(paths) or Path(logged.get("TOKENIZER_PATH", "")).name == path.name
    return Data(folder, path, tokenizer, is_assumed=not is_named)

"""The data that a run would read: as it is on the disk, or else as its name and the settings imply."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from golf.data.layout import find_shards
from golf.errors import UserError

SHARD_TOKENS = 100_000_000  # In the hosted sets, and by default in a build.
CASEOPS_FUSED_SHARE = 0.915  # Of FineWeb's tokens, those left after fusing, as another entry measured it.


class Data(NamedTuple):
    folder: str
    on_disk: bool  # If not, what follows is assumed.
    vocab_size: int
    train_shards: int | None
    shard_tokens: float  # That the model reads from each, after any fusing.


def _vocab_size_by_name(script: ModuleType, folder: Path) -> int:
    """0 where the name does not tell."""
    if hosted := re.match(r"fineweb10B_sp(\d+)", folder.name):
        return int(hosted[1])
    return {script.SCYLLA: 998, "python_docs": 1024}.get(folder.name, 0)


def assumed_data(script: ModuleType, cfg: Any, folder: Path) -> Data:
    vocab_size = cfg.vocab_size or _vocab_size_by_name(script, folder)
    fuses = folder.name == script.CASEOPS
    if cfg.tokenizer_path and Path(cfg.tokenizer_path).is_file():
        tokenizer = script.load_tokenizer(Path(cfg.tokenizer_path))
        vocab_size = cfg.vocab_size or tokenizer.vocab_size
        fuses = tokenizer.caseops
    if not vocab_size:
        raise UserError(f"there is no data at {folder} to tell the size of its vocabulary. Add VOCAB_SIZE=N.")
    share = CASEOPS_FUSED_SHARE if fuses and cfg.fuse_case_tokens else 1
    return Data(str(folder), False, vocab_size, None, SHARD_TOKENS * share)


def data_plan(script: ModuleType, cfg: Any, log: Any) -> Data:
    """Data that is there gets the checks that a run makes, and their warnings go to `log`."""
    folder = script.find_data(cfg)
    if not find_shards(folder, "val") or (folder / "INCOMPLETE").exists():
        return assumed_data(script, cfg, folder)
    data = script.Dataset(cfg, log)
    lengths = [data.lengths[path] for path in data.train]
    shard_tokens = sum(lengths) / len(lengths) if lengths else SHARD_TOKENS
    return Data(str(folder), True, data.tokenizer.vocab_size, len(lengths), shard_tokens * data.fused_share)

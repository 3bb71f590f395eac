"""A run as it comes before the referee: what it claims, and its script, of which only the public names are used."""

import functools
import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError

from golf.errors import UserError
from golf.runs.diff.losses import LOSSES, Result, open_losses, read_result
from golf.script.source import is_packed

MODULE = "golf_refereed"


class CannotJudge(UserError):
    """Something that the referee needs is absent. It says nothing against the score."""


class FalseScore(Exception):
    """Proof against the score, met on the way to something else."""


class Machine(BaseModel):
    code_sha256: str
    device_type: str = "cpu"


class Settings(BaseModel):
    """Those that tell how the text was scored. A script that lacks one has that part off."""

    data_path: str = ""
    tokenizer_path: str = ""
    fuse_case_tokens: bool = False
    doc_mask: bool = False
    compute_dtype: str = "float32"
    eval_mode: str = "plain"
    eval_seq_len: PositiveInt
    eval_stride: PositiveInt = 1
    ttt_enabled: bool = False
    ttt_mode: str = ""
    ttt_chunk_tokens: PositiveInt = 1
    mixer_enabled: bool = False
    mixer_learn_at: list[int] = []

    @property
    def adapts(self) -> bool:
        return self.ttt_enabled or self.mixer_enabled

    @property
    def trains_along_the_text(self) -> bool:
        return self.ttt_enabled and self.ttt_mode == "sgd"

    @property
    def remembers(self) -> bool:
        """Whether a document's score depends on the documents before it."""
        return self.mixer_enabled or self.trains_along_the_text


class Claims(BaseModel):
    val_bpb: float
    val_loss: float
    val_tokens: int
    val_bytes: int
    val_max_tokens: PositiveInt | None = None  # The stored targets that were scored, if that was not all.
    bytes_model: int
    model_params: int
    warnings: list[str] = []
    overlaps: list[str] = []
    environment: Machine
    config: Settings


@functools.lru_cache(maxsize=1)
def _compiled(source: bytes | str, name: str) -> CodeType:
    return compile(source, name, "exec", dont_inherit=True)


@contextmanager
def running(what: str) -> Iterator[None]:
    """An edited script can raise anything."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        raise CannotJudge(f"{what} failed ({cause}). Mend that, and run the referee again.") from None


def _read_claims(folder: Path, result: Result) -> Claims:
    try:
        return Claims.model_validate(result.model_dump())
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise CannotJudge(f"{folder / 'result.json'} is damaged ({cause}). Get it as the run wrote it.") from None


class Case:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.script_path = folder / "train_gpt.py"
        self.model_path = folder / "model.bin"
        self.losses_path = folder / LOSSES
        for path in (folder / "result.json", self.script_path, self.model_path):
            if not path.is_file():
                raise CannotJudge(f"{path} is missing. Copy the run's whole folder.")
        self.result = read_result(folder)
        self.claims = _read_claims(folder, self.result)
        self.settings = self.claims.config
        other = folder / "scripts" / f"{self.claims.environment.code_sha256[:12]}.py"  # If another one scored it.
        self.script_path = other if other.is_file() else self.script_path
        source = self.script_path.read_bytes()
        self.program: tuple[bytes | str, str] = source, "train_gpt.py"
        if hashlib.sha256(source).hexdigest() != self.claims.environment.code_sha256:
            raise CannotJudge(f"{self.script_path} is not the script that gave the score. Put that one back.")

    @property
    def keeps_losses(self) -> bool:
        """The earliest scripts wrote none."""
        return self.result.evaluations is not None or self.losses_path.exists()

    @functools.cached_property
    def losses(self) -> np.ndarray | None:
        """The nats of each target, mapped from the disk. None if the file is missing or damaged."""
        return open_losses(self.losses_path) if self.losses_path.is_file() else None

    @property
    def ran_out_of_time(self) -> bool:
        return any("MAX_EVAL_SECONDS" in warning for warning in self.claims.warnings)

    def fresh_script(self) -> ModuleType:
        """A new module each time, so that nothing which one use leaves in a global reaches the next."""
        module = sys.modules[MODULE] = ModuleType(MODULE)  # Dataclasses look their module up.
        module.__file__ = str(self.script_path.absolute())
        with running(f"importing {self.script_path}"):
            exec(_compiled(*self.program), vars(module))
        if isinstance(self.program[0], bytes) and is_packed(self.program[0]):
            self.program = module._s, module._n  # What it unpacked, which took seconds.
        return module

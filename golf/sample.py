"""Generate text from a model.bin or a weights.pt, on the CPU. It stops early where the model ends the document.

golf sample logs/cpu_s1337 --prompt "The function returns"
golf sample logs/fork_s1337 --script logs/fork_s1337/train_gpt.py
"""

import argparse
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from golf import inside as gpt
from golf.data.tokenizers.decode import CaseOpsDecoder, Decoder, decoder_for
from golf.data.tokenizers.encode import Job
from golf.errors import UserError, user_errors
from golf.places import golf_command
from golf.script.frozen import load_script
from golf.script.source import is_packed, readable_form

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A young model emits them, and a terminal would obey.
Softcap = Callable[[torch.Tensor, float], torch.Tensor]


def _is_golfs_own(script: Path) -> bool:
    """Readable or packed."""
    own = Path(gpt.script_path())
    code = script.read_bytes()
    readable = readable_form(script, code) or b""
    if readable.splitlines() == own.read_bytes().splitlines():
        return True
    if not is_packed(code):
        return False
    try:
        from golf.script.match import packs_to  # It takes seconds, and needs python-minifier.

        return bool(packs_to(own, script))
    except (ImportError, UserError):
        return False


def _other_script_beside(model_path: Path) -> Path | None:
    """A run keeps a copy of its script. It is only compared, never run: a model may come from anyone."""
    beside = model_path.with_name("train_gpt.py")
    return beside if beside.is_file() and not _is_golfs_own(beside) else None


def _command_with(script: Path, args: argparse.Namespace) -> str:
    """The user's own command, with --script added."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args(["MODEL"]))
    given = {name: value for name, value in vars(args).items() if name != "model" and value != defaults[name]}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    return golf_command("sample", args.model, *options, "--script", script)


def open_model(script: ModuleType, path: Path, args: argparse.Namespace) -> tuple[gpt.GPT, gpt.Json]:
    other = _other_script_beside(path) if path.is_file() and not args.script else None
    if not other:
        return script.load_model(path)
    advice = f"If you trust that script, run: {_command_with(other, args)}"
    try:
        loaded = script.load_model(path)
    except user_errors():
        raise UserError(
            f"{path} does not open with golf's train_gpt.py, and {other} differs from it. {advice}"
        ) from None
    print(f"warning: {other} differs from golf's train_gpt.py, so the text may be wrong. {advice}", file=sys.stderr)
    return loaded


def _likely_places(model_path: Path, name: str) -> Iterator[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        yield Path(json.loads(model_path.with_name("result.json").read_bytes())["config"]["tokenizer_path"])
    yield model_path.parent / name
    for root in (Path.cwd(), *Path.cwd().parents):
        yield root / "data/tokenizers" / name
        yield from (folder / name for folder in root.glob("data/datasets/*"))


def find_tokenizer(given: Path | None, model_path: Path, wanted: gpt.Json) -> Path:
    """By its hash: another tokenizer of the same size would decode without complaint, to nonsense."""
    for path in [given] if given else _likely_places(model_path, wanted["name"]):
        if (given or path.is_file()) and hashlib.sha256(path.read_bytes()).hexdigest() == wanted["sha256"]:
            return path
    cause = f"{given} is not the tokenizer" if given else "could not find the tokenizer"
    raise UserError(f"{cause} that {model_path} was trained with, {wanted['name']}. Name it with --tokenizer.")


def opening_ids(prompt: str, tokenizer: Path, decoder: Decoder, model: gpt.GPT) -> list[int]:
    """The prompt as the start of a training document would look."""
    ids = np.zeros(0, np.int64)
    if prompt:
        encoder = Job(tokenizer, decoder, model.bos_id, find_repetitive=False).encoder
        ids = np.array(encoder.encode([prompt.encode(errors="replace")])[0], np.int64)
    if isinstance(decoder, CaseOpsDecoder) and model.cfg.fuse_case_tokens:
        ids = gpt.fuse_case_tokens(ids, gpt.load_tokenizer(tokenizer).space_id)[0]
    if model.bos_id >= 0:
        return [model.bos_id, *ids.tolist()]
    # With no marker between documents, a line end is the nearest thing to a start.
    return ids.tolist() or [next((i for i in range(model.cfg.vocab_size) if decoder([i]) == b"\n"), 0)]


def choose(logits: torch.Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    values, ids = logits.double().topk(min(top_k or len(logits), len(logits)))
    return int(ids[torch.multinomial(((values - values[0]) / temperature).softmax(0), 1, generator=generator)])


@torch.inference_mode()
def generate(model: gpt.GPT, softcap: Softcap, opening: list[int], args: argparse.Namespace) -> list[int]:
    ids, generator = list(opening), torch.Generator().manual_seed(args.seed)
    for _ in range(args.tokens):
        logits = model(torch.tensor([ids[-model.cfg.eval_seq_len :]]))[0, -1]
        token = choose(softcap(logits, model.cfg.logit_softcap), args.temperature, args.top_k, generator)
        if token == model.bos_id:
            break
        ids.append(token)
    return ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model.bin, a weights.pt, or OUT_DIR/RUN_ID")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the start of the document")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="most to add (default: %(default)s)")
    parser.add_argument(
        "--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: %(default)s)"
    )
    parser.add_argument("--top-k", type=int, default=50, metavar="N", help="0 draws from all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the draws (default: %(default)s)")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="default: the run's, or its like under data/")
    parser.add_argument(
        "--script", type=Path, metavar="PATH", help="run this train_gpt.py, a fork's, to open the model"
    )


def run(args: argparse.Namespace) -> int:
    for name in ("tokens", "temperature", "top_k", "seed"):
        if not 0 <= getattr(args, name) < (2**63 if name == "seed" else math.inf):
            raise UserError(f"--{name.replace('_', '-')} is {getattr(args, name)}; it must be a number from 0 up.")
    path = args.model / "model.bin" if args.model.is_dir() else args.model
    script = load_script(args.script, ["load_model", "softcap"]) if args.script else gpt
    model, trained_with = open_model(script, path, args)
    tokenizer = find_tokenizer(args.tokenizer, path, trained_with)
    decoder = decoder_for(tokenizer)
    ids = generate(model.eval(), script.softcap, opening_ids(args.prompt, tokenizer, decoder, model), args)
    print(CONTROL.sub("\ufffd", decoder(ids).decode(errors="replace")))
    return 0

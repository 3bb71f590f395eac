"""The second half of run.sh: choose the recipe, provide its data, and become the training process."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

import train_gpt as gpt
from golf.console import whole_number
from golf.data.hosted import DEFAULT_TRAIN_SHARDS, HOSTED
from golf.errors import UserError, user_errors
from golf.files import write_whole
from golf.launch import provision
from golf.launch.environment import gpu_capabilities
from golf.paths import user_path
from golf.places import ROOT, data_folder, spare_folder, writable
from golf.script.frozen import frozen_path
from golf.script.source import source_beside

SCRIPT = ROOT / "train_gpt.py"
PATH_VARIABLES = ("OUT_DIR", "DATA_PATH", "TOKENIZER_PATH", "TOKENIZER_META_PATH", "START_FROM")


def count_gpus(env: Mapping[str, str]) -> int:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and gpu_capabilities(env):
        raise UserError(
            f"the driver lists a GPU that torch {torch.__version__} cannot use. Check that the driver supports "
            f"CUDA {torch.version.cuda or '12.8'}, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return gpus


def with_defaults(given: Mapping[str, str], gpus: int) -> dict[str, str]:
    """The user's variables, and those that this machine calls for. The user's own always win."""
    env = dict(given)
    env |= {name: str(user_path(env[name])) for name in PATH_VARIABLES if env.get(name, "").startswith("~")}
    if not (gpus or env.get("RECIPE") or env.get("START_FROM")):  # A saved model names its own recipe.
        env["RECIPE"] = "cpu"
    if not env.get("OUT_DIR") and not writable(Path(gpt.Config.out_dir)):
        env["OUT_DIR"] = str(spare_folder(env) / gpt.Config.out_dir)
    return env


def read_settings(env: Mapping[str, str]) -> gpt.Config:
    source = gpt.given_knobs(env).get("start_from")
    return gpt.Config.from_env(env, gpt.read_model(Path(source))["config"] if source else None)


def modules_needed(given: Mapping[str, str]) -> Iterator[str]:
    """What this job imports besides torch and numpy."""
    gpus = count_gpus(given)
    env = with_defaults(given, gpus)
    cfg = read_settings(env)
    only_scores = cfg.start_from and gpt.is_artifact(Path(cfg.start_from))
    if cfg.export == "trellis" and not only_scores:
        yield from ("constriction", "numba")
    if packs(env):
        yield "python_minifier"
    yield from provision.modules_needed(cfg, provision.locate(cfg, data_folder(env)), gpus)


def adjust_shards(cfg: gpt.Config, env: Mapping[str, str], gpus: int, folder: Path) -> Path:
    """A new run gets the shards that a hosted set still lacks, and a resumed one those that it began with."""
    run = Path(cfg.out_dir, cfg.run_id)
    if cfg.resume and number_in(env, "NNODES", 1) > 1:
        return folder  # Only node 0 knows whether the run has begun, and all nodes must choose alike.
    if cfg.resume and any((run / name).exists() for name in ("run.json", "log.txt")):
        return provision.as_at_start(cfg, folder, run)
    if gpus or env.get("TRAIN_SHARDS"):
        provision.top_up(folder, number_in(env, "TRAIN_SHARDS", DEFAULT_TRAIN_SHARDS))
    return folder


def provide_data(env: Mapping[str, str], gpus: int, data_dir: Path) -> Path:
    """The folder of the data that the variables ask for, fetched or built if it is not there."""
    cfg = gpt.Config.from_env(env)
    folder = provision.locate(cfg, data_dir)
    if cfg.data_path:
        return folder
    provision.mention_scylla(cfg, folder, data_dir)
    if not provision.is_ready(folder):
        provision.make(folder, data_dir, gpus, env.get("TRAIN_SHARDS"))
    elif folder.name in HOSTED:
        return adjust_shards(cfg, env, gpus, folder)
    return folder


def packs(env: Mapping[str, str]) -> bool:
    """`contender` is for record attempts, where every byte of code is taken from the model."""
    return bool(number_in(env, "PACK", int(env.get("RECIPE", "").strip() == "contender")))


def provide_script(env: Mapping[str, str]) -> Path:
    if not packs(env):
        return SCRIPT
    out_dir = Path(gpt.given_knobs(env).get("out_dir", gpt.Config.out_dir))
    source = SCRIPT.read_bytes()
    packed = frozen_path(source, out_dir, packed=True)
    if not source_beside(packed).exists():
        write_whole(source_beside(packed), source)
    if not packed.exists():
        provision.golf("pack", source_beside(packed), "--out", packed)
    return packed


def number_in(env: Mapping[str, str], name: str, default: int, low: int = 0) -> int:
    try:
        return whole_number(low)(env.get(name) or str(default))
    except argparse.ArgumentTypeError:
        raise UserError(f"{name}={env[name]} must be a whole number, at least {low}.") from None


def launcher(env: Mapping[str, str], gpus: int) -> list[str]:
    """The command that takes the script: Python for one process, torchrun for more."""
    nodes = number_in(env, "NNODES", 1, low=1)
    processes = number_in(env, "NPROC_PER_NODE", gpus or 1, low=1)
    if processes > gpus > 0:
        raise UserError(f"NPROC_PER_NODE={processes}, but this machine has {gpus} GPUs.")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    if nodes == 1:
        return [*torchrun, "--standalone", "--local-addr=127.0.0.1"] if processes > 1 else [sys.executable]
    if not env.get("MASTER_ADDR") or number_in(env, "NODE_RANK", nodes) >= nodes:
        raise UserError(f"NNODES={nodes} needs NODE_RANK, from 0 to {nodes - 1}, and MASTER_ADDR, node 0's address.")
    meeting = [f"--master_addr={env['MASTER_ADDR']}", f"--master_port={number_in(env, 'MASTER_PORT', 29500)}"]
    return [*torchrun, f"--nnodes={nodes}", f"--node_rank={number_in(env, 'NODE_RANK', 0)}", *meeting]


def plan(given: Mapping[str, str], gpus: int, data_dir: Path) -> tuple[list[str], dict[str, str]]:
    """The command and its variables."""
    command = launcher(given, gpus)
    env = with_defaults(given, gpus)
    if env.get("RECIPE") != given.get("RECIPE"):
        print("no GPU found: running the small `cpu` recipe")
    if env.get("OUT_DIR") and not given.get("OUT_DIR"):
        print(f"this folder is read-only: using OUT_DIR={shlex.quote(env['OUT_DIR'])}")
    if not env.get("START_FROM"):
        env["DATA_PATH"] = str(provide_data(env, gpus, data_dir))
    elif data_dir != ROOT / "data":  # The script would not look there.
        env["DATA_PATH"] = str(provision.locate(read_settings(env), data_dir))
    script = provide_script(env)
    if len(command) > 1:  # Bad input should be one line, not one under torchrun's report of failed workers.
        gpt.prepare(env, gpt.Log(silent=True), script.read_bytes())
    return [*command, str(script)], env


def main() -> int:
    try:
        command, env = plan(os.environ, count_gpus(os.environ), data_folder(os.environ))
    except user_errors(OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    sys.stdout.flush()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # torchrun would undo nohup, but leaves a blocked signal so.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    os.execve(command[0], command, env)  # Signals must reach the trainer itself.

"""The second half of run.sh: choose the recipe, provide its data, and become the training process."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from golf import inside as gpt
from golf.console import whole_number
from golf.data.hosted import DEFAULT_TRAIN_SHARDS, HOSTED
from golf.errors import UserError, user_errors
from golf.files import write_whole
from golf.launch import provision
from golf.launch.data_shape import assumed_data
from golf.launch.environment import gpu_capabilities
from golf.launch.prices import prices_for
from golf.launch.shards import shards_needed
from golf.paths import user_path
from golf.places import ROOT, data_folder, spare_folder, writable
from golf.script.frozen import frozen_path
from golf.script.source import source_beside

SCRIPT = ROOT / "train_gpt.py"
PATH_VARIABLES = ("OUT_DIR", "DATA_PATH", "TOKENIZER_PATH", "TOKENIZER_META_PATH", "START_FROM")
FASTEST_CARD = 2.5  # In H100s: a guess at the most that a B200 or an AMD card is worth.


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


def h100s_here(env: Mapping[str, str], gpus: int) -> float | None:
    """The most that the run's GPUs are worth in H100s. None for several machines, which must all choose alike."""
    if number_in(env, "NNODES", 1) > 1:
        return None
    is_faster = torch.version.hip or any(card.startswith("10.") for card in gpu_capabilities(env))
    return number_in(env, "NPROC_PER_NODE", gpus or 1) * (FASTEST_CARD if is_faster else 1)


def begun_run(cfg: gpt.Config, env: Mapping[str, str]) -> Path | None:
    """The folder of the run that this launch takes up. Of several machines only node 0 could know, so none asks."""
    run = Path(cfg.out_dir, cfg.run_id)
    has_begun = any((run / name).exists() for name in ("run.json", "log.txt"))
    return run if cfg.resume and has_begun and number_in(env, "NNODES", 1) == 1 else None


def shards_wanted(cfg: gpt.Config, env: Mapping[str, str], gpus: int, folder: Path) -> int:
    """Of a hosted set. A resumed run needs just those that it began with, even on another machine."""
    run = begun_run(cfg, env)
    if run and (count := provision.shards_at_start(folder, run)):
        return count
    if env.get("TRAIN_SHARDS"):
        return number_in(env, "TRAIN_SHARDS", 0)
    return shards_needed(gpt, cfg, assumed_data(gpt, cfg, folder), h100s_here(env, gpus))


def provide_hosted(cfg: gpt.Config, env: Mapping[str, str], gpus: int, folder: Path, data_dir: Path) -> Path:
    wanted = shards_wanted(cfg, env, gpus, folder)
    run = begun_run(cfg, env)
    if not provision.is_ready(folder):
        is_exact = run or env.get("TRAIN_SHARDS") or wanted < DEFAULT_TRAIN_SHARDS
        provision.make(folder, data_dir, gpus, wanted if is_exact else None)
        if not is_exact:  # Fewer may be hosted, which a top-up takes in its stride.
            provision.top_up(folder, wanted)
        return folder
    if cfg.resume and number_in(env, "NNODES", 1) > 1:
        return folder  # Only node 0 knows whether the run has begun, and all nodes must choose alike.
    may_grow = not run or provision.shards_at_start(folder, run)
    if may_grow and (gpus or env.get("TRAIN_SHARDS")):
        provision.top_up(folder, wanted)
    return provision.as_at_start(cfg, folder, run) if run else folder


def provide_data(env: Mapping[str, str], gpus: int, data_dir: Path) -> Path:
    """The folder of the data that the variables ask for, fetched or built if it is not there."""
    cfg = gpt.Config.from_env(env)
    folder = provision.locate(cfg, data_dir)
    if cfg.data_path:
        return folder
    provision.mention_scylla(cfg, folder, data_dir)
    if folder.name in HOSTED:
        return provide_hosted(cfg, env, gpus, folder, data_dir)
    if not provision.is_ready(folder):
        provision.make(folder, data_dir, gpus, None)
    return folder


def provide_prices(env: Mapping[str, str], gpus: int, data_dir: Path) -> dict[str, str]:
    cfg = gpt.Config.from_env(env)
    located = replace(cfg, data_path=str(provision.locate(cfg, data_dir)))
    return prices_for(gpt, located, SCRIPT.read_bytes(), env, gpus)


def packs(env: Mapping[str, str]) -> bool:
    """`contender` is for record attempts, where every byte of code is taken from the model."""
    is_attempt = env.get("RECIPE", "").strip() == "contender" and env.get("SIZE", "").strip() != "tiny"
    return bool(number_in(env, "PACK", int(is_attempt)))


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
    try:
        return [*command, str(provide(env, gpus, data_dir, checks=len(command) > 1))], env
    except gpt.MissingName as error:  # A fork that was tidied can still run, since it needs only its variables.
        print(f"warning: launching train_gpt.py as it is, without fetching or packing: {error}")
        return [*command, str(SCRIPT)], env


def provide(env: dict[str, str], gpus: int, data_dir: Path, checks: bool) -> Path:
    """Add the data and any prices to the variables. Returns the script to launch."""
    if not env.get("START_FROM"):
        env |= provide_prices(env, gpus, data_dir)  # First, since it may refuse the run, and it decides the shards.
        env["DATA_PATH"] = str(provide_data(env, gpus, data_dir))
    elif data_dir != ROOT / "data":  # The script would not look there.
        env["DATA_PATH"] = str(provision.locate(read_settings(env), data_dir))
    script = provide_script(env)
    if checks:  # Bad input should be one line, not one under torchrun's report of failed workers.
        gpt.prepare(env, gpt.Log(silent=True), script.read_bytes())
    return script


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

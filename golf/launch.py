"""The second half of run.sh: choose the recipe, provide its data, and become the training process."""

import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

import train_gpt as gpt
from golf import cli
from golf.environment import ROOT, gpu_capabilities
from golf.errors import UserError
from golf.python_docs import write_python_docs

HOSTED = {f"fineweb10B_sp{size}": f"sp{size}" for size in (1024, 4096, 8192)} | {gpt.CASEOPS: "caseops"}


def golf(*words: object) -> None:
    if cli.main([str(word) for word in words]):
        raise UserError(f"`golf {' '.join(map(str, words))}` failed; the cause is above.")


def count_gpus(env: Mapping[str, str]) -> int:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and gpu_capabilities(env):
        raise UserError(
            f"the driver lists a GPU that torch {torch.__version__} cannot use. Check that the driver supports "
            f"CUDA {torch.version.cuda or '12.8'}, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return gpus


def provide_data(env: Mapping[str, str], gpus: int, data_dir: Path) -> Path:
    """The folder of the data that the variables ask for, fetched or built if it is not there."""
    cfg = gpt.Config.from_env(env)
    folder = gpt.find_data(cfg)
    if cfg.data_path:
        return folder
    if cfg.recipe == "window" and folder.name == gpt.SP1024:
        print(f"not using the Scylla data (data/datasets/{gpt.SCYLLA}): training on sp1024")
    if any(folder.glob("fineweb_train_*.bin")) and not (folder / "INCOMPLETE").exists():
        return folder
    folder = data_dir / "datasets" / folder.name
    if folder.name == "python_docs":
        write_python_docs(text := data_dir / "raw/python_docs.jsonl")
        golf("data", "build", text, "--out", folder, "--vocab-size", 1024, "--val-docs", 20)
    elif folder.name not in HOSTED:
        raise UserError(f"your variables ask for the Scylla data, which is not at {folder}. docs/data.md builds it.")
    elif not gpus:
        raise UserError(f"there is no data at {folder}. Run `golf data fetch {HOSTED[folder.name]}`, or set DATA_PATH.")
    else:
        shards = ["--train-shards", env["TRAIN_SHARDS"]] if env.get("TRAIN_SHARDS") else []
        golf("data", "fetch", HOSTED[folder.name], "--data-dir", data_dir, *shards)
    return folder


def provide_script(env: Mapping[str, str]) -> Path:
    script = ROOT / "train_gpt.py"
    if not whole_number(env, "PACK", 0):
        return script
    # Named by content, so that packing an edited script cannot replace one that another run is using.
    name = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    packed = Path(env.get("OUT_DIR") or gpt.Config.out_dir, ".packed", name, script.name)
    if not packed.exists():
        golf("pack", script, "--out", packed)
    return packed


def whole_number(env: Mapping[str, str], name: str, default: int, low: int = 0) -> int:
    text = env.get(name) or str(default)
    if not text.isdecimal() or int(text) < low:
        raise UserError(f"{name}={text} must be a whole number, at least {low}.")
    return int(text)


def launcher(env: Mapping[str, str], gpus: int) -> list[str]:
    """The command that takes the script: Python for one process, torchrun for more."""
    nodes, processes = whole_number(env, "NNODES", 1, low=1), whole_number(env, "NPROC_PER_NODE", gpus or 1, low=1)
    if processes > gpus > 0:
        raise UserError(f"NPROC_PER_NODE={processes}, but this machine has {gpus} GPUs.")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    if nodes == 1:
        return [*torchrun, "--standalone", "--local-addr=127.0.0.1"] if processes > 1 else [sys.executable]
    if not env.get("MASTER_ADDR") or whole_number(env, "NODE_RANK", nodes) >= nodes:
        raise UserError(f"NNODES={nodes} needs NODE_RANK, from 0 to {nodes - 1}, and MASTER_ADDR, node 0's address.")
    meeting = [f"--master_addr={env['MASTER_ADDR']}", f"--master_port={whole_number(env, 'MASTER_PORT', 29500)}"]
    return [*torchrun, f"--nnodes={nodes}", f"--node_rank={env['NODE_RANK']}", *meeting]


def plan(given: Mapping[str, str], gpus: int, data_dir: Path = ROOT / "data") -> tuple[list[str], dict[str, str]]:
    """The command and its variables. The user's own always win."""
    env, command = dict(given), launcher(given, gpus)
    if not env.get("START_FROM"):  # A saved model names its own recipe.
        if not gpus and not env.get("RECIPE"):
            print("no GPU found: running the small `cpu` recipe")
            env["RECIPE"] = "cpu"
        env["DATA_PATH"] = str(provide_data(env, gpus, data_dir))
    script = provide_script(env)
    if len(command) > 1:  # Bad input should be one line, not one under torchrun's report of failed workers.
        gpt.prepare(env, gpt.Log(silent=True), script.read_bytes())
    return [*command, str(script)], env


def main() -> int:
    try:
        command, env = plan(os.environ, count_gpus(os.environ))
    except (UserError, gpt.UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    sys.stdout.flush()
    os.execve(command[0], command, env)  # Signals must reach the trainer itself.


if __name__ == "__main__":
    sys.exit(main())

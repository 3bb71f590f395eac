"""Print, as JSON, what this interpreter lacks for the job that the variables describe.

golf.launch.environment runs this in each interpreter that it considers, so any import may fail here.

usage: python -m golf.launch.needs gpu|cpu
"""

import importlib
import json
import os
import sys
from collections.abc import Iterator, Mapping


def lacking(module: str) -> str | None:
    """The library whose absence or damage keeps this module from importing."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        return (error.name or module).partition(".")[0]
    except Exception:  # Libraries built for another numpy or CUDA raise all kinds.
        ours = module == "train_gpt" or module.startswith("golf.")
        return None if ours else module  # No install mends a slip in the script; the launch will show it.
    return None


def torch_is_fit(gpu: bool) -> bool:
    if lacking("torch"):
        return False
    import torch

    return torch.__version__ >= "2.9.1" and bool(torch.version.cuda or not gpu)


def missing_libraries(env: Mapping[str, str], gpu: bool) -> Iterator[str | None]:
    if not torch_is_fit(gpu):
        yield "torch"
    elif absent := lacking("numpy") or lacking("train_gpt"):
        yield absent
    else:
        yield from map(lacking, job_modules(env))


def job_modules(env: Mapping[str, str]) -> list[str]:
    try:
        from golf.launch import start

        return list(start.modules_needed(env))
    except Exception as error:
        # Reading a START_FROM file can itself need a library. Any other fault is for the launch to report.
        cause = error.__context__
        return [cause.name] if isinstance(cause, ImportError) and cause.name else []


def main(kind: str) -> None:
    gpu = kind == "gpu"
    missing = sorted(set(filter(None, missing_libraries(os.environ, gpu))))
    report: dict[str, object] = {"missing": missing}
    if gpu and "torch" not in missing:
        report["cuda"] = sys.modules["torch"].version.cuda
        report["has_fa3"] = not lacking("flash_attn_interface")
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])

"""Keeps train_gpt.py's contract with its launchers (settings, files, signals, exit status) without loading torch."""

import hashlib
import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

__all__ = ["Config", "UserError"]


class UserError(Exception):
    pass


@dataclass
class Config:
    seed: int = 0
    score: float = 1.0
    fault: str = ""  # crash, over, pause (once), or wait (once, for SIGTERM).
    start_from: str = ""
    note: str = field(default="", metadata={"scope": "local"})
    resume: str = field(default="", metadata={"scope": "local"})
    run_id: str = field(default="", metadata={"scope": "local"})
    out_dir: str = field(default="logs", metadata={"scope": "local"})

    @classmethod
    def from_env(cls, env):
        return cls(**{f.name: f.type(env[f.name.upper()]) for f in fields(cls) if f.name.upper() in env})


def main():
    config = Config.from_env(os.environ)
    if os.environ.get("RANK", "0") != "0":
        return 0
    folder = Path(config.out_dir, config.run_id)
    first = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: ((folder / "saved").touch(), sys.exit(75)))
    with (folder / "starts").open("a") as starts:
        print(os.environ.get("WORLD_SIZE", 1), file=starts)
    if config.fault == "wait" and first:
        time.sleep(300)
    if config.fault == "crash" or (config.fault == "pause" and first):
        return 2 if config.fault == "crash" else 0
    code = Path(__file__).read_bytes()
    result = {"val_bpb": config.score + config.seed / 100, "steps": 5, "verdict": {"size": config.fault != "over"}}
    result |= {"config": asdict(config), "environment": {"code_sha256": hashlib.sha256(code).hexdigest()}}
    (folder / "result.json").write_text(json.dumps(result | {"bytes_code": len(code)}))
    print("done")
    return 0


if __name__ == "__main__":
    sys.exit(main())

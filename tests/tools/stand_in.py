"""Keeps train_gpt.py's contract with its launchers (settings, files, signals, exit status) without loading torch."""

import hashlib
import json
import math
import os
import random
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
    init_by_name: int = 0
    score: float = 1.0
    # crash, raise, over, or slow (over the time limit); or, once: pause, die, wait (for SIGTERM) or hold (for a file).
    fault: str = ""
    fault_seed: int = -1  # If set, the fault spares the other seeds.
    rate: float = 0.01  # The score is best at 0.1,
    width: int = 4  # and at 6,
    eval_boost: float = 0.0  # and with much of this.
    # Effects to plant: each is added to the score as it is, and so is their `synergy` if the first two are both set.
    plant_a: float = 0.0
    plant_b: float = 0.0
    plant_c: float = 0.0
    synergy: float = 0.0
    noise: float = 0.0  # The deviation of a draw that follows the seed, the planted effects and the note.
    iterations: int = 0  # Each counts as a second of training.
    start_from: str = ""
    note: str = field(default="", metadata={"scope": "local"})
    resume: str = field(default="", metadata={"scope": "local"})
    run_id: str = field(default="", metadata={"scope": "local"})
    out_dir: str = field(default="logs", metadata={"scope": "local"})

    def __post_init__(self):
        if self.width > 8 and self.rate > 0.5:
            raise UserError("so high a RATE needs a WIDTH of 8 at most.")

    @classmethod
    def from_env(cls, env):
        try:
            return cls(**{f.name: f.type(env[f.name.upper()]) for f in fields(cls) if f.name.upper() in env})
        except ValueError as error:
            raise UserError(error) from None


def trained_score(config):
    off_best = (math.log10(config.rate) + 1) ** 2 - 1 + abs(config.width - 6) - 2  # 0 at the defaults.
    planted = (config.plant_a, config.plant_b, config.plant_c)
    together = config.synergy if config.plant_a and config.plant_b else 0
    luck = random.Random(repr((config.seed, planted, config.note))).gauss(0, config.noise)
    return round(config.score + config.seed / 100 + off_best / 10 + sum(planted) + together + luck, 12)


def misbehave(fault, first):
    """An exit status, if the run ends here."""
    if fault == "wait" and first:
        time.sleep(300)
    while fault == "hold" and not Path("release").exists():
        time.sleep(0.05)
    if fault == "die" and first:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ZeroDivisionError("a slip in an edit")
    if fault == "crash":
        print("error: the loss is not finite", file=sys.stderr)
        return 2
    return 0 if fault == "pause" and first else None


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
    print(f"WARNING: {config.run_id} only pretends to train.")
    fault = config.fault if config.fault_seed in (-1, config.seed) else ""
    if (status := misbehave(fault, first)) is not None:
        return status
    code = Path(__file__).read_bytes()
    model = Path(config.start_from).read_text() if config.start_from else str(trained_score(config))
    (folder / "model.bin").write_text(model)
    (folder / "train_gpt.py").write_bytes(code)
    verdict = {"size": fault != "over", "train_time": fault != "slow"}
    result = {"val_bpb": float(model) - config.eval_boost, "steps": 5, "verdict": verdict}
    result |= {"train_seconds": 0 if config.start_from else config.iterations}
    result |= {"config": asdict(config), "environment": {"code_sha256": hashlib.sha256(code).hexdigest()}}
    (folder / "result.json").write_text(json.dumps(result | {"bytes_code": len(code)}))
    print("done")
    return 0


if __name__ == "__main__":
    sys.exit(main())

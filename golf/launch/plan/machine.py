"""The machine that a plan is for."""

import argparse
import re
from typing import NamedTuple

from golf.launch.pace import PREDICTED_GPUS

PREDICTED_CARDS = ("H100", "H200")  # An H200 has an H100's arithmetic, and is taken to be no faster.


class Machine(NamedTuple):
    gpus: int  # 0 for a CPU.
    card: str

    def __str__(self) -> str:
        return f"{self.gpus} x {self.card}" if self.gpus else "a CPU"

    @property
    def is_predicted(self) -> bool:
        return self.card in PREDICTED_CARDS

    @property
    def shares(self) -> float:
        """How many GPUs' shares of the challenge's machine fall to each of these."""
        return PREDICTED_GPUS / max(1, self.gpus)


CHALLENGE = Machine(PREDICTED_GPUS, "H100")
CPU = Machine(0, "CPU")


def parse_machine(text: str) -> Machine:
    found = re.fullmatch(r"(?:([1-9]\d{0,3}) ?X ?)?(?!\d+ ?X)(\w[\w -]*)", text.strip().upper(), re.ASCII)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a machine such as 8xH100, 1xA100 or cpu")
    return CPU if found[2] == CPU.card else Machine(int(found[1] or 1), found[2])

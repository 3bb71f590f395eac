"""EMULATE_STEP_MS for each run that lacks it. A run gets it when its turn comes, since that can take minutes."""

import os

from golf.launch.prices import is_emulated, needs_estimate, prices_for
from golf.script.frozen import Script
from golf.sweep.runs import Run


class Pricing:
    def __init__(self, script: Script, is_here: bool) -> None:
        self.script = script
        self.is_here = is_here  # Nothing tells what GPUs a Slurm job will get.

    def _gpus(self) -> int:
        return self.script.module.torch.cuda.device_count() if self.is_here else 0

    def will_estimate(self, run: Run) -> bool:
        config = self.script.config(run.settings)
        return is_emulated(config) and needs_estimate(self.script.module, config, self._gpus())

    def settings(self, run: Run) -> dict[str, str]:
        script = self.script
        config = script.config(run.settings)
        if not is_emulated(config):
            return run.settings
        return run.settings | prices_for(script.module, config, script.source, os.environ | run.settings, self._gpus())

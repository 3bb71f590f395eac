"""Drive a train_gpt.py on the pretend machine. All that the tool knows of the script's insides is in this file."""

import collections
import contextlib
import importlib.util
import inspect
import itertools
import sys
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import compiler
import cost
import device
import documents
import machine
import numpy as np
import torch
from device import DEVICE

SCRIPT = Path(__file__).resolve().parents[2] / "train_gpt.py"
VOCABULARIES = {"window": 998, "frontier": 8192, "contender": 8192, "baseline": 1024}  # Of each GPU recipe's data.
LOOPED = {"NUM_LAYERS": "2", "NUM_LOOPS": "1", "LOOP_START": "0", "LOOP_END": "0", "PARALLEL_START_LAYER": "1"}
TWO_LAYERS = {  # Each kind of layer that a recipe has still appears.
    "window": {"NUM_LAYERS": "2", "WINDOW_ATTN_LAYERS": "1", "VE_LAYERS": "1"},
    "frontier": LOOPED,
    "contender": LOOPED | {"DENSE_SOURCES": "0"},
    "baseline": {"NUM_LAYERS": "2"},
}
FROZEN_ALONE = {"ttt_enabled": False, "mixer_enabled": False}  # Whatever the recipe turns on.
MIXER = {"mixer_enabled": True, "mixer_store": True, "mixer_learn_at": (1,)}
EVALUATIONS = {
    "plain": {"eval_mode": "plain", "ttt_enabled": False},
    "sliding": {"eval_mode": "sliding", "ttt_enabled": False},
    "stream": {"eval_mode": "stream", "ttt_enabled": False},
    "sgd": {"ttt_mode": "sgd", "ttt_enabled": True},
    "lora": {"ttt_mode": "lora", "ttt_enabled": True},
    "mixer": {"eval_mode": "stream", "ttt_enabled": False} | MIXER,
    "lora and mixer": {"ttt_mode": "lora", "ttt_enabled": True} | MIXER,
}
CLOCK_SAMPLES = 1000
TEXT_SAMPLES = 32  # Steps of text, over which the slowest rank is averaged.


def replace_probes(gpt):
    """Every replacement of a function of the script. These need real values, so each kernel that is current wins."""
    gpt.probe_backend = gpt.probe_kernel = machine.returning("")
    gpt.mismatch = machine.returning(0.0)
    gpt.wins_trial = machine.returning(True)


class Step(NamedTuple):
    """A typical step, in one phase of a run, of the slowest of the ranks whose microbatches have one shape."""

    phase: str
    share: float  # The phase's, of the clock.
    ranks: list[int]
    shapes: list[list[int]]  # Of each microbatch.
    excess: float  # The share of its attention's tiles by which it is above those ranks' mean.
    passes: list  # The launches of the forward and backward passes.
    update: list  # Those of the optimiser and the averages.
    peak_bytes: int

    @property
    def title(self):
        shapes = " + ".join("x".join(map(str, shape)) for shape in self.shapes)
        return f"{self.phase}, ranks {','.join(map(str, self.ranks))} ({shapes})"


@contextlib.contextmanager
def opened(path):
    """Yield the script as a module, on the pretend machine. A fault of the user's ends the process with one line."""
    if not path.is_file():
        sys.exit(f"error: {path} is not a file; --script takes a train_gpt.py.")
    spec = importlib.util.spec_from_file_location("train_gpt", path)
    gpt = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(gpt)
    replace_probes(gpt)
    machine.pretend()
    compiler.install()
    try:
        with device.attached():
            yield gpt
    except gpt.UserError as error:
        sys.exit(f"error: {error}")


class Run:
    """A run on eight ranks, set up as the script does it. `variables` are the script's."""

    def __init__(self, gpt, variables):
        self.gpt = gpt
        self.out_dir = tempfile.TemporaryDirectory()
        self.jobs = [self.join(rank, variables) for rank in range(machine.RANKS)]
        self.cfg = self.jobs[0].cfg
        # The script allows for the graphs of one rank and one evaluation mode, and this process has them all.
        torch._dynamo.config.recompile_limit *= machine.RANKS

    def join(self, rank, variables):
        gpt = self.gpt
        with machine.as_rank(rank) as torchrun_variables:
            env = {**variables, **torchrun_variables, "OUT_DIR": self.out_dir.name}
            cfg = gpt.Config.from_env(env)
            world = gpt.World.join(env, cfg.dist_timeout_seconds)
        gpt.need(
            cfg.attention in ("auto", "fa3", "torch"), f"ATTENTION={cfg.attention} has no price; use fa3 or torch."
        )
        gpt.need(cfg.vocab_size or cfg.recipe in VOCABULARIES, f"RECIPE={cfg.recipe} needs VOCAB_SIZE here.")
        cfg = replace(cfg, vocab_size=cfg.vocab_size or VOCABULARIES[cfg.recipe])
        log = gpt.Log(silent=True)
        if rank == 0:
            log.warn = lambda text: print(f"WARNING: {text}", file=sys.stderr) if "kernel" in text else None
        return gpt.fit_machine(gpt.Job(cfg, world, log))

    def build_model(self, training):
        """Older scripts, which `--script` compares with, build one model to train and another to score."""
        asks = "training" in inspect.signature(self.gpt.build_model).parameters
        options = {"training": training} if asks else {}
        return self.gpt.build_model(self.jobs[0], documents.BOS_ID, **options)

    def phases(self):
        """By name, each phase's share of the clock and the plan of its first step."""
        plans = collections.defaultdict(list)
        for sample in range(CLOCK_SAMPLES):
            # The schedule has one measure of progress, whether the clock or the steps drive it.
            step = int((sample + 0.5) / CLOCK_SAMPLES * self.cfg.iterations)
            plan = self.gpt.plan_step(self.cfg, step, 0.0)
            name = "looped" if plan.looped else "unlooped"
            length = getattr(plan, "seq_len", self.cfg.train_seq_len)
            name += "" if length == self.cfg.train_seq_len else f" at {length}"
            tokens = batch_tokens(self.cfg, plan)
            name += "" if tokens == self.cfg.train_batch_tokens else f", {tokens} tokens"
            plans[name].append(plan)
        return {name: (len(found) / CLOCK_SAMPLES, found[0]) for name, found in plans.items()}

    def steps(self):
        """A Step for each phase and each kind of rank."""
        model = self.build_model(training=True)
        first_plan = self.gpt.plan_step(self.cfg, 0, 0.0)
        kinds = collections.defaultdict(list)
        for rank in range(machine.RANKS):
            kinds[tuple(batch.inputs.shape for batch in self.batches(model, first_plan, 0, rank))].append(rank)
        for ranks in kinds.values():
            trainer = self.gpt.Trainer(self.jobs[ranks[0]], model)
            for phase, (share, plan) in self.phases().items():
                batches, excess = self.slowest_batches(model, plan, ranks)
                shapes = [list(batch.inputs.shape) for batch in batches]
                take_step(trainer, batches, plan)  # The first one compiles, and allocates the optimiser's state.
                yield Step(phase, share, ranks, shapes, excess, *take_step(trainer, batches, plan))

    def evaluations(self, names):
        """Rehearse these evaluation modes, and yield its name and its launches."""
        job = self.jobs[0]
        model = self.build_model(training=False)
        for name in names:
            knobs = EVALUATIONS[name]
            in_mode = replace(job, cfg=replace(job.cfg, max_eval_seconds=0, **FROZEN_ALONE | knobs))
            mode = self.gpt.final_mode(in_mode.cfg)
            tokens = self.gpt.evaluator_for(in_mode, model, mode).rehearsal_tokens()
            if mode in self.gpt.CORRECTIONS:  # A first document, to learn from.
                tokens = np.r_[documents.typical_tokens(1024), tokens]
                tokens[1024] = documents.BOS_ID
            with DEVICE.recording() as launches:
                self.gpt.target_losses(in_mode, model, tokens, mode)
            yield name, launches

    def batches(self, model, plan, step, rank):
        length = self.gpt.block_length(self.cfg)
        blocks = documents.step_blocks(batch_tokens(self.cfg, plan) // length, length, step)
        dealer = types.SimpleNamespace(job=self.jobs[rank], model=model)  # A whole trainer would hold memory.
        deal = self.gpt.Trainer.batches
        if "plan" in inspect.signature(deal).parameters:
            return deal(dealer, blocks, plan)
        return self.gpt.Trainer(self.jobs[rank], model).batches(blocks)  # An older script's.

    def slowest_batches(self, model, plan, ranks):
        """Batches whose attention costs what the slowest rank's does on average, and their `excess`."""
        steps = range(TEXT_SAMPLES if self.cfg.doc_mask else 1)
        tiles = np.array([[tiles_in(self.batches(model, plan, step, rank)) for rank in ranks] for step in steps])
        slowest = tiles.max(1).mean()
        step, place = np.unravel_index(np.abs(tiles - slowest).argmin(), tiles.shape)
        return self.batches(model, plan, step, ranks[place]), 1 - tiles.mean() / slowest


def batch_tokens(cfg, plan):
    return getattr(plan, "batch_tokens", cfg.train_batch_tokens)  # Older scripts' plans lack it.


def tiles_in(batches):
    """That a layer's attention visits, if it has no window."""
    lengths = []
    for inputs, _, bounds in batches:
        edges = range(0, inputs.numel() + 1, inputs.size(1)) if bounds is None else DEVICE.values_of(bounds)
        lengths += [end - start for start, end in itertools.pairwise(edges)]
    return cost.attention_tiles(lengths, window=0)


def take_step(trainer, batches, plan):
    DEVICE.memory.reset_peak()
    with DEVICE.recording() as passes:
        trainer.backward(batches, plan)
    with DEVICE.recording() as update:
        trainer.update(plan)
    return passes, update, DEVICE.memory.peak

"""The real loop on the full-size schedules, with a simulated clock and no model."""

import os
import re
import types

import numpy as np
import pytest
import torch

import train_gpt as gpt

SIMULATIONS = int(os.environ.get("GOLF_TEST_STALLS", 6))
STEP_SECONDS = {"window": (0.080, 0.080), "frontier": (0.081, 0.119), "baseline": (0.044, 0.044)}  # Unlooped, looped.


class Simulation:
    """Stands in for the trainer, and for the machine's clock."""

    def __init__(self, cfg, step_seconds, stalls, rng):
        self.job = gpt.Job(cfg, gpt.World(torch.device("cpu")), gpt.Log(silent=True))
        self.costs, self.stalls, self.rng = step_seconds, sorted(stalls), rng
        self.step, self.seconds, self.now, self.figures = 0, 0.0, 0.0, {}
        self.cursor, self.qat_grid, self.step_seconds = (0, 0), None, step_seconds[0]

    def batches(self, *_):
        return []

    def backward(self, _, plan):
        self.now += self.costs[plan.looped] * self.rng.uniform(0.97, 1.1)
        while self.stalls and self.now >= self.stalls[0][0]:
            self.now += self.stalls.pop(0)[1]
        return torch.ones(())

    def update(self, _):
        self.step += 1
        return torch.ones(2)

    def run(self, monkeypatch, folder):
        monkeypatch.setattr(gpt.time, "perf_counter", lambda: self.now)
        block = self.job.cfg.train_batch_tokens // self.job.cfg.virtual_gpus
        loader = types.SimpleNamespace(cfg=self.job.cfg, block=block, take=lambda cursor, _: ([0], cursor))
        loop = gpt.Loop(self, loader, gpt.Checkpoints(self.job, folder), gpt.Interrupts())
        reason = loop.run(lambda: 1.0, gpt.GridSearch(lambda: 0.0, 0.0))
        loop.monitor.review(loop.plan, reason)
        return loop.plan


@pytest.mark.parametrize("seed", range(SIMULATIONS))
def test_a_stall_leaves_no_time_unused_and_the_run_ends_at_its_planned_rate(seed, monkeypatch, tmp_path):
    rng = np.random.default_rng(seed)
    recipe = list(STEP_SECONDS)[seed % 3]
    monkeypatch.setattr(gpt.World, "lead", seed // 3 % 2)
    length = 10 ** rng.uniform(0, 2)
    latest = 580 - length - 0.2
    start = rng.choice([0, latest, rng.uniform(0, latest), rng.uniform(latest - 100, latest)])
    cfg = gpt.Config.from_env({"RECIPE": recipe})
    simulation = Simulation(cfg, STEP_SECONDS[recipe], [(start, length)], rng)
    last = simulation.run(monkeypatch, tmp_path)
    assert not simulation.stalls and 0 <= cfg._loop_seconds - simulation.now < 1
    assert last.lr_scale == pytest.approx(cfg.min_lr, abs=0.003) and not simulation.job.log.cautions


@pytest.mark.parametrize("period", [7, 40])
@pytest.mark.parametrize("seed", range(10))
def test_stalls_that_keep_coming_are_left_room_for(period, seed, monkeypatch, tmp_path):
    class Stalling(Simulation):
        def backward(self, batches, plan):
            self.now += 0.8 * (self.step % period == seed % period)
            return super().backward(batches, plan)

    cfg = gpt.Config(max_wallclock_seconds=30, gptq_reserve_ms=300)
    simulation = Stalling(cfg, (0.1, 0.1), [], np.random.default_rng(seed))
    simulation.run(monkeypatch, tmp_path)
    assert 0 <= cfg._loop_seconds - simulation.now < 2


def test_emulated_prices_a_tenth_higher_give_an_eleventh_fewer_steps(monkeypatch, tmp_path):
    steps = []
    for prices in ("81,119", "89.1,130.9"):
        env = {"RECIPE": "frontier", "EMULATE_GPUS": "8", "EMULATE_STEP_MS": prices, "CHECKPOINT_EVERY_SECONDS": "0"}
        cfg = gpt.Config.from_env(env)
        simulation = Simulation(cfg, (0.7, 1.0), [(100, 50)], np.random.default_rng(0))
        simulation.run(monkeypatch, tmp_path)
        steps.append(simulation.step)
    assert steps[0] == pytest.approx(596 * (0.35 / 0.081 + 0.65 / 0.119), abs=3)
    assert 1 - steps[1] / steps[0] == pytest.approx(1 / 11, abs=0.001)


def test_a_stall_after_the_first_step_of_a_short_run_does_not_end_it(monkeypatch, tmp_path):
    cfg = gpt.Config(iterations=99999, max_wallclock_seconds=13, gptq_reserve_ms=1000, warmdown_frac=0.5)
    for guess in (0.0, 0.05):
        simulation = Simulation(cfg, (0.05, 0.05), [(0.06, 4.2)], np.random.default_rng(0))
        simulation.step_seconds = guess
        assert simulation.run(monkeypatch, tmp_path).lr_scale < 0.05 and 11.8 < simulation.now <= 12


def test_a_stall_that_takes_the_warmdown_gets_a_warning(monkeypatch, tmp_path):
    cfg = gpt.Config(max_wallclock_seconds=20, use_gptq=False, warmdown_frac=0.5)
    simulation = Simulation(cfg, (0.05, 0.05), [(12, 7.9)], np.random.default_rng(0))
    simulation.run(monkeypatch, tmp_path)
    [warning] = simulation.job.log.cautions
    assert re.search(r"ended training at 0.8\d of the full learning rate, where 0.02 was planned", warning)


def test_a_resumed_run_takes_no_step_that_it_has_no_time_for(monkeypatch, tmp_path):
    cfg = gpt.Config(max_wallclock_seconds=20, use_gptq=False)
    simulation = Simulation(cfg, (1.0, 1.0), [], np.random.default_rng(0))
    simulation.step, simulation.seconds = 19, 19.5
    simulation.run(monkeypatch, tmp_path)
    assert simulation.step == 19

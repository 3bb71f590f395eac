import itertools

import numpy as np
import pytest
import torch
from support import random_model, tiny_config

import train_gpt as gpt


def test_the_window_schedule_by_steps():
    cfg = gpt.Config.from_env({"MAX_WALLCLOCK_SECONDS": "0"})
    plans = [gpt.plan_step(cfg, step, 1e9) for step in (0, 750, 5500, 7250, 8350, 8650)]
    assert [plan.lr_scale for plan in plans] == pytest.approx([1, 1, 1, 0.5, 650 / 3500, 0.1])
    assert [plan.momentum for plan in plans[:3]] == pytest.approx([0.92, 0.955, 0.99])
    assert [(plan.swa, plan.qat) for plan in plans[3:]] == [(False, False), (True, False), (True, True)]


def test_the_frontier_schedule_by_the_clock():
    cfg = gpt.Config.from_env({"RECIPE": "frontier", "USE_GPTQ": "0"})
    plans = [gpt.plan_step(cfg, 100, 600 * share) for share in (0.15, 0.34, 0.36, 0.575, 0.915, 0.99)]
    assert [plan.lr_scale for plan in plans] == pytest.approx([1, 0.66 / 0.85, 0.64 / 0.85, 0.5, 0.1, 0.1])
    assert [plan.looped for plan in plans] == [False, False, True, True, True, True]


def test_a_slow_first_step_or_a_short_run_does_not_start_in_the_last_phase():
    plans = [gpt.plan_step(gpt.Config(), 1, 5.0), gpt.plan_step(gpt.Config(iterations=100), 1, 0.1)]
    assert all(plan.lr_scale > 0.98 and not plan.swa and not plan.qat for plan in plans)


@pytest.mark.parametrize("seed", range(30))
def test_whichever_limit_binds_the_run_ends_inside_it_with_the_rate_near_zero(seed):
    rng = np.random.default_rng(seed)
    shape = {"WARMDOWN_FRAC": 0.6} if seed % 2 else {"WARMDOWN_ITERS": rng.integers(200, 4000)}
    cfg = tiny_config(MAX_WALLCLOCK_SECONDS=100, ITERATIONS=rng.choice([300, 10**6]), **shape)
    pace, times, scales = rng.uniform(0.05, 0.3), [], []
    while len(times) < cfg.iterations and not gpt.out_of_time(cfg, sum(times), max(times[-10:], default=0)):
        scales.append(gpt.plan_step(cfg, len(times), sum(times)).lr_scale)
        times.append(pace * rng.uniform(0.7, 1.4))
    assert sum(times) <= 91 and (len(times) == cfg.iterations or sum(times) > 90)
    assert 0 < scales[-1] < 0.03 and max(scales) <= 1
    assert all(later < earlier + 0.01 for earlier, later in itertools.pairwise(scales[100:]))


@pytest.mark.parametrize(("decay", "swa_from"), [(0.997, 99), (0, 3), (0.8, 3), (0, 99)])
def test_averages_match_their_definitions_and_hold_none_of_the_start(decay, swa_from):
    model = random_model(tiny_config(EMA_DECAY=decay, SWA_EVERY=2))
    averages, values = gpt.Averages(model, model.cfg), np.arange(8.0) ** 2
    for step, value in enumerate(values):
        gpt.weights_of(model)["skip_weights"].fill_(value)
        averages.update(swa=step >= swa_from)
    means = [np.average(values, weights=decay ** np.arange(7, -1, -1))] if decay else []
    means += [values[swa_from::2].mean()] if swa_from < 8 else []
    expected = torch.full((1, 32), np.mean(means or values[-1:]), dtype=torch.float32)
    torch.testing.assert_close(averages.result()["skip_weights"], expected)

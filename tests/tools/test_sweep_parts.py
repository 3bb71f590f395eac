"""A search's parts, each against an answer that is known without it."""

import itertools
import math
import statistics

import numpy as np
import pytest
from scipy import stats

import train_gpt as gpt
from golf.sweep import sampler
from golf.sweep.effects import knob_effects
from golf.sweep.output import Output, end_lines, start_line
from golf.sweep.ranking import noise
from golf.sweep.screening import shortened_settings
from golf.sweep.space import Choices, Range, corners, locate


@pytest.mark.parametrize("recipe", gpt.RECIPES)
@pytest.mark.parametrize("clock", [{}, {"MAX_WALLCLOCK_SECONDS": "0"}, {"USE_GPTQ": "0"}])
def test_a_screened_run_passes_through_the_full_schedule(recipe, clock):
    env = {"RECIPE": recipe, **clock}
    full = gpt.Config.from_env(env)
    short = gpt.Config.from_env(env | shortened_settings(full, 0.2, []))
    steps = 500 if recipe == "cpu" else 7000
    step_seconds = (full._loop_seconds if full.max_wallclock_seconds else 600) / steps
    first = 10  # So that no step falls exactly on a change of phase, where rounding would decide.
    for step in range(first, steps if full.max_wallclock_seconds else full.iterations, 35):
        expected = gpt.plan_step(full, step, step * step_seconds)
        assert gpt.plan_step(short, step // 5, step // 5 * step_seconds) == pytest.approx(expected)
    assert short.ema_decay**100 == pytest.approx(full.ema_decay**500, rel=1e-6)
    assert (short.swa_every * 5, short.gptq_reserve_ms) == (full.swa_every, full.gptq_reserve_ms)


def test_a_count_is_never_scaled_to_off_and_other_knobs_can_be_named():
    settings = shortened_settings(gpt.Config(swa_every=2), 0.1, ["val_loss_every"])
    assert (settings["SWA_EVERY"], settings["VAL_LOSS_EVERY"]) == ("1", "400")


def test_effects_on_a_whole_grid_are_the_plain_means():
    space = {"A": Choices(("x", "y", "z")), "B": Choices(("1", "2"))}
    points = list(corners(space))
    scores = np.random.default_rng(0).random(len(points)).tolist()
    for effect in knob_effects(space, points, scores):
        levels = space[effect.knob].values
        means = {v: statistics.mean(s for p, s in zip(points, scores) if p[effect.knob] == v) for v in levels}
        assert effect.costs == pytest.approx({value: mean - min(means.values()) for value, mean in means.items()})


def test_a_knob_gets_no_credit_for_the_company_that_it_kept():
    space = {"IDLE": Choices(("a", "b")), "RATE": Range(0.001, 1, log=True)}
    rates = [0.001, 0.002, 0.005, 0.05, 0.1, 0.2, 1]
    points = [{"IDLE": "a" if 0.01 < rate < 0.5 else "b", "RATE": str(rate)} for rate in rates]
    scores = [(math.log10(rate) + 1) ** 2 for rate in rates]
    rate, idle = knob_effects(space, points, scores)
    assert (rate.size, idle.size) == pytest.approx((4, 0), abs=1e-3)
    assert float(min(rate.costs, key=rate.costs.get)) == pytest.approx(0.1, rel=0.05)
    for count in (0, 1):
        assert [effect.size for effect in knob_effects(space, points[:count], scores[:count])] == [None, None]


def test_noise_is_students_interval():
    ours, theirs = np.random.default_rng(1).normal(size=(2, 4)).tolist()
    for paired, test in ((False, stats.ttest_ind), (True, stats.ttest_rel)):
        low, high = test(ours, theirs).confidence_interval(0.95)
        assert noise(ours, theirs, paired) == pytest.approx((high - low) / 2)
    assert noise([1], [2], False) is noise([1, 1], [2, 2], False) is None


SPACE = {
    "LOG": Range(1e-5, 0.1, log=True),
    "NARROW": Range(0.99, 0.9999),
    "STEP": Range(0.1, 0.7, step=0.1),
    "WHOLE": Range(64, 512, step=64, whole=True),
    "WHOLE_LOG": Range(1, 1000, log=True, whole=True),
    "CHOICE": Choices(("", "2,3")),
}


def test_draws_lie_in_the_space_and_fill_it():
    points = list(itertools.islice(sampler.proposals(SPACE, [], seed=0, modelled=False), 200))
    assert all(locate(SPACE, point) == point for point in points)
    values = {name: {point[name] for point in points} for name in SPACE}
    assert values["STEP"] == {f"0.{digit}" for digit in range(1, 8)} and len(values["NARROW"]) > 100
    assert values["WHOLE"] == set(map(str, range(64, 513, 64)))
    assert 3e-4 < statistics.median(map(float, values["LOG"])) < 3e-3
    history = [(points[0], None), (points[1], sampler.FAILED), (points[2], 1.0), (points[3] | {"LOG": "5"}, 0.5)]
    assert locate(SPACE, next(sampler.proposals(SPACE, history, seed=0, modelled=True)))


def test_draws_go_where_scores_were_good_and_not_where_runs_failed():
    space = {"X": Range(0, 1)}
    history = [({"X": str(x / 20)}, sampler.FAILED if x > 12 else 2 - x / 20) for x in range(21)]
    draws = [float(next(sampler.proposals(space, history, seed, modelled=True))["X"]) for seed in range(10)]
    assert all(0.4 < draw < 0.7 for draw in draws)


def torchrun(status):
    return (
        f"E1225 api.py:882] failed (exitcode: {status}) local_rank: 1 (pid: 9) of binary: python\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    )


@pytest.mark.parametrize(
    ("printed", "status", "crashed", "cause"),
    [
        ("", 1, True, "exit status 1"),
        ("", -11, True, "ended by signal 11"),
        ("[rank1]: KeyError: 'x'\n" + torchrun(1), 1, True, "KeyError: 'x'"),
        ("error: out of memory.\nerror: another rank died\n" + torchrun(2), 1, True, "out of memory."),
        (torchrun(-9), 1, False, "ended by signal 9"),
        (torchrun(75), 1, False, "stopped"),
        ("error: another rank died, or gave no answer\n" + torchrun(2), 1, False, "another rank died"),
        ("torch.distributed.elastic.multiprocessing.api.SignalException: got signal: 15", 1, False, "stopped"),
    ],
)
def test_a_crash_is_told_from_a_kill_by_the_last_stint(printed, status, crashed, cause):
    earlier = start_line() + "error: an old one" + end_lines(2, 1.5, 8)
    output = Output(earlier + start_line() + printed + end_lines(status, 10, 2))
    assert (output.crashed, output.process_seconds) == (crashed, 32) and output.cause.startswith(cause)

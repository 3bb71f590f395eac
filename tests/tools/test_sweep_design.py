"""Designs and their statistics, each against an answer that is known without them."""

import itertools

import numpy as np
import pytest
from scipy import stats

from golf.factorial.design import make_design, sizes_for
from golf.factorial.estimates import Analysis, Layout, holm
from golf.factorial.report import DesignReport


def design_of(count, size=None, mirror=False):
    return make_design({f"p{i}": {f"K{i}": "1"} for i in range(count)}, size, mirror)


def signs(design):
    return np.array([[2 * int(digit) - 1 for digit in row[: len(design.parts)]] for row in design.rows])


def simulated(design, effects, rng, seeds=(1,), deviation=1.0):
    """Each seed also shifts all its runs alike, by far more than the noise."""
    means = (signs(design) > 0) @ np.array(effects)
    draws = {seed: means + rng.normal(0, 30) + rng.normal(0, deviation, len(means)) for seed in seeds}
    return {(row, seed): score for seed in seeds for row, score in zip(design.rows, draws[seed])}


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 11, 19, 23, 40, 47, 63])
def test_any_two_parts_meet_equally_often_in_each_state_and_no_row_repeats(count):
    for size in sizes_for(count):
        matrix = np.hstack([signs(design_of(count, size)), np.ones((size, 1))])
        assert (matrix.T @ matrix == size * np.eye(count + 1)).all()
        assert len(np.unique(matrix, axis=0)) == size and (matrix[0, :-1] == -1).all()


def test_twelve_rows_are_plackett_and_burmans():
    first = "11011100010"
    assert set(design_of(11, 12).rows) == {first[i:] + first[:i] for i in range(11)} | {"0" * 11}


@pytest.mark.parametrize(("count", "rows"), [(1, 2), (2, 4), (3, 8), (4, 8), (5, 12), (8, 12), (9, 16), (63, 64)])
def test_by_default_three_columns_are_spare_where_that_can_be(count, rows):
    assert len(design_of(count).rows) == rows


@pytest.mark.parametrize(
    ("count", "size", "mirror", "share"),
    [(11, 12, False, 1 / 3), (11, 12, True, 0), (7, 8, False, 1), (7, 8, True, 0), (8, 16, False, 0), (5, 12, True, 0)],
)
def test_the_stated_confounding_is_the_most_that_a_pure_interaction_leaks(count, size, mirror, share):
    design = design_of(count, size, mirror)
    leaks = []
    for a, b in itertools.combinations(signs(design).T, 2):
        analysis = Analysis(design, {(row, 1): score for row, score in zip(design.rows, a * b / 2)})
        leaks += [abs(estimate.effect) for estimate in analysis.estimates()]
    assert (max(leaks), analysis.layout.confounding) == pytest.approx((share, share), abs=1e-6)


def test_one_part_over_seeds_is_the_paired_t_test():
    design = design_of(1)
    off, on = [1.10, 1.31, 1.22, 1.05], [1.08, 1.27, 1.21, 1.00]
    scores = {(row, seed): side[seed] for row, side in zip(design.rows, (off, on)) for seed in range(4)}
    (estimate,) = Analysis(design, scores).estimates()
    test = stats.ttest_rel(on, off)
    assert (estimate.p, estimate.low, estimate.high) == pytest.approx((test.pvalue, *test.confidence_interval()))


def test_a_saturated_design_gets_lenths_error_as_in_montgomerys_filtration_example():
    """Its fifteen effects give a pseudo standard error of 2.625 and a margin of 6.75."""
    effects = [21.625, 3.125, 9.875, 14.625, 0.125, -18.125, 16.625, 2.375, -0.375, -1.125]
    effects += [1.875, 4.125, -1.625, -2.625, 1.375]
    design = design_of(15, 16)
    estimates = Analysis(design, simulated(design, effects, np.random.default_rng(0), deviation=0)).estimates()
    assert [estimate.effect for estimate in estimates] == pytest.approx(effects)
    assert (estimates[0].error, estimates[0].high - effects[0]) == pytest.approx((2.625, 6.75), abs=0.005)
    assert [estimate.effect for estimate in estimates if estimate.p < 0.05] == pytest.approx(
        [effect for effect in effects if abs(effect) > 6.75]
    )


def test_holms_adjustment():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "mirror", "seeds", "lost", "most"),
    [
        (7, False, (1,), 0, 0.97),  # From spare columns,
        (11, False, (1, 2), 0, 0.97),  # from seeds,
        (7, True, (1, 2), 9, 0.97),  # and with runs missing, the intervals are exact.
        (11, False, (1,), 0, 1),  # Lenth's are too wide.
    ],
)
def test_intervals_cover_at_their_rate_and_idle_parts_are_seldom_named(count, mirror, seeds, lost, most):
    rng = np.random.default_rng(count)
    design = design_of(count, 12, mirror)
    effects = [-4, 1.5] + [0] * (count - 2)
    covered, alarms = [], []
    for _ in range(600):
        scores = list(simulated(design, effects, rng, seeds).items())
        estimates = Analysis(design, dict(scores[i] for i in rng.permutation(len(scores))[lost:])).estimates()
        covered += [estimate.low <= effect <= estimate.high for estimate, effect in zip(estimates, effects)]
        alarms.append(any(estimate.verdict in ("helps", "hurts") for estimate in estimates[2:]))
    assert 0.93 < np.mean(covered) < most and np.mean(alarms) < 0.07


def test_with_a_run_missing_from_a_saturated_design_no_effect_is_made_up():
    design = design_of(11, 12)
    scores = simulated(design, [1] * 11, np.random.default_rng(0))
    scores.popitem()
    report = DesignReport(design, scores, planned=12)
    assert {(each.effect, each.verdict) for each in report.estimates} == {(None, "too few runs to tell")}
    assert "1 run(s) have no score" in report.as_text()


def test_half_of_a_mirrored_design_is_not_taken_for_a_whole_one():
    design = design_of(11, 12, mirror=True)
    assert Layout(design, [(row, 1) for row in design.rows[:12]]).method == "lenth"
    assert Layout(design, [(row, 1) for row in design.rows[1:13]]).method is None


def test_a_seed_that_changes_nothing_does_not_narrow_the_intervals():
    design = design_of(4)
    once = simulated(design, [1, 0, 0, 0], np.random.default_rng(0))
    twice = DesignReport(design, once | {(row, 2): score for (row, _), score in once.items()}, planned=16)
    assert twice.estimates == DesignReport(design, once, planned=8).estimates and "left out" in twice.warnings[0]

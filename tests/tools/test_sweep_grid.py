"""Grids that are larger than their budget."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
from entries import STAND_IN, golf_json, refusal

from golf.script.frozen import Script

SCORES, WIDTHS, COUNTS = [2, 3, 4, 5, 6], [2, 3, 5, 6, 7], [1, 2, 3, 4, 5]
SMALL = {"SCORE": SCORES, "WIDTH": WIDTHS, "ITERATIONS": COUNTS}
MILLION = {"SCORE": [*range(2, 102)], "FAULT_SEED": [*range(100)], "ITERATIONS": [*range(100)]}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(grid, budget=""):
    knobs = "".join(f"{name} = {values}\n" for name, values in grid.items())
    Path("s.toml").write_text(f"seeds = [1]\nscript = '{STAND_IN}'\n[grid]\n{knobs}[search]\n{budget}")
    return "s.toml"


def planned(capfd, grid, budget):
    runs = golf_json(capfd, "sweep", write(grid, budget), "--dry-run")[1]["runs"]
    return [tuple(float(run["settings"][name]) for name in grid) for run in runs[1:]]


@pytest.mark.parametrize("budget", ["trials = 5", "runs = 6", "gpu_hours = 9"])
def test_five_trials_give_each_knob_its_five_values(capfd, budget):
    columns = zip(*planned(capfd, SMALL, budget)[:5])
    assert [sorted(column) for column in columns] == list(SMALL.values())


def test_knobs_do_not_change_in_step(capfd):
    points = planned(capfd, {name: [2, 3] for name in (*SMALL, "FAULT_SEED")}, "trials = 6")
    for first, second in itertools.combinations(zip(*points), 2):
        assert len(set(zip(first, second))) == 4


def test_a_larger_budget_adds_to_the_same_trials_until_all_that_the_script_takes_are_there(capfd):
    grid = {"WIDTH": [4, 9, 10], "RATE": [0.01, 0.1, 1]}
    points = planned(capfd, grid, "gpu_hours = 9")
    assert sorted(points) == [(4, 0.1), (4, 1), (9, 0.01), (9, 0.1), (10, 0.01), (10, 0.1)]
    assert planned(capfd, grid, "trials = 3") == points[:3]


def test_a_search_that_began_in_the_grids_own_order_goes_on_with_what_it_left_out(capfd):
    begun = [{"SCORE": "2", "WIDTH": "2", "ITERATIONS": str(count)} for count in COUNTS]
    trials = [{"name": f"trial{number}", "knobs": knobs} for number, knobs in enumerate(begun, 1)]
    Path("logs/s").mkdir(parents=True)
    Path("logs/s/search.json").write_text(json.dumps({"format_version": 1, "trials": trials}))
    points = planned(capfd, SMALL, "trials = 9")
    assert points[:5] == [(2, 2, count) for count in COUNTS]
    assert sorted(point[0] for point in points[5:]) == SCORES[1:]


def test_a_million_points_are_searched_without_going_through_them(capfd, monkeypatch):
    asked, config = Counter(), Script.config
    monkeypatch.setattr(Script, "config", lambda *args: asked.update(["points"]) or config(*args))
    status, report = golf_json(capfd, "sweep", write(MILLION, "trials = 3"))
    assert status == 0 and asked["points"] < 5000
    assert "the budget left 999997 of the grid's points untried." in report["warnings"]
    for name in MILLION:
        assert len({standing["knobs"][name] for standing in report["ranking"] if standing["name"] != "baseline"}) == 3


def test_a_million_points_with_no_budget_are_refused(capfd):
    assert "[grid] has 1,000,000 points, so it needs a budget" in refusal(capfd, "sweep", write(MILLION))


def test_a_value_that_fits_only_the_last_value_of_the_first_knob_is_no_slip(capfd):
    grid = {"WIDTH": [9, 10, 5], "SCORE": [*range(2, 32)], "ITERATIONS": [*range(30)], "RATE": [0.1, 1]}
    points = planned(capfd, grid, "trials = 6")
    assert {width for width, *_, rate in points if rate == 1} == {5}

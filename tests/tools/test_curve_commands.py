"""`golf plot` and `golf export-metrics`, against the metrics.jsonl of real runs."""

import json

import matplotlib.image
import numpy as np
import pytest
from entries import golf, refusal, write_entry
from real_runs import copy_of_runs, edit, unfinish
from support import read_result

from golf.runs import tensorboard
from golf.runs.baseline import BY_STEP, BY_TIME, SCORES, difference
from golf.runs.metrics import read_from, surviving
from golf.runs.plot import draw


@pytest.fixture
def runs(dataset, tmp_path):
    return copy_of_runs(dataset, tmp_path / "runs")


def events(run, kind):
    return [
        event for event in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if event["event"] == kind
    ]


def panels(*paths, baseline=None):
    figure = draw(paths, baseline)
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    return {axes.get_title("left"): axes for axes in figure.axes}, legend


def test_a_reader_waits_for_whole_lines_and_the_later_step_wins(tmp_path):
    path, line = tmp_path / "metrics.jsonl", '{{"event": "step", "step": {}, "train_loss": {}}}\n'.format
    path.write_text(line(1, 5) + line(2, 4) + line(3, 3)[:20])
    before, offset = read_from(path, 0)
    with path.open("a") as file:
        file.write("\n" + line(2, 4.5) + line(3, 3.5))  # The cut line stays cut: the run was killed and resumed.
    after, _ = read_from(path, offset)
    assert (len(before), len(after)) == (2, 2)
    assert [event["train_loss"] for event in surviving(before + after)] == [5, 4.5, 3.5]


def test_each_panel_draws_the_runs_own_figures(runs):
    run = runs / "tiny_seed2"
    axes, steps = panels(run)[0], events(run, "step")
    drawn = {
        "Loss by time": ("train_seconds", "train_loss"),
        "Loss by step": ("step", "train_loss"),
        "Learning rate": ("step", "lr_scale"),
        "Step time": ("step", "step_ms"),
    }
    for title, (x, y) in drawn.items():
        assert axes[title].lines[0].get_xydata().tolist() == [[step[x], step[y]] for step in steps]
    assert list(axes["Loss by step"].lines[1].get_ydata()) == [val["val_loss"] for val in events(run, "val")]
    marks = {text.get_text(): text.get_position()[0] for text in axes["Learning rate"].texts}
    assert marks == {phase["name"]: phase["step"] for phase in events(run, "phase")} and "warmdown" in marks
    bars = [1000 * bar.get_height() for bar in axes["Bytes per tensor"].patches]
    sizes = [tensor["bytes"] for tensor in read_result(run)["tensors"]]
    assert (sum(bars), max(bars)) == pytest.approx((sum(sizes), max(sizes)))


def test_running_runs_and_other_entries_get_the_panels_that_they_can_fill(runs, tmp_path):
    unfinish(runs / "tiny_seed3")
    assert panels(runs / "tiny_seed3")[0].keys() == {"Loss by time", "Loss by step", "Learning rate", "Step time"}
    entry = write_entry(tmp_path / "entry")
    assert panels(entry)[0]["Step time"].lines[0].get_xydata().tolist() == [[200, 90]]
    ours, theirs = panels(runs, entry)[1]
    assert (
        ours.startswith("tiny (")
        and ours.endswith("2 seeds, 1 unfinished)")
        and theirs == "entry (1.2005 bpb, 3 seeds)"
    )


def test_the_picture_is_of_the_kind_that_its_name_says(runs, tmp_path, capfd):
    assert golf(capfd, "plot", runs, "--out", tmp_path / "new/a.png")[0] == 0
    assert matplotlib.image.imread(tmp_path / "new/a.png").std() > 0.05
    assert golf(capfd, "plot", write_entry(tmp_path / "entry"), "--out", tmp_path / "a.svg")[0] == 0
    assert "<svg" in (tmp_path / "a.svg").read_text()
    assert ".png" in refusal(capfd, "plot", runs, "--out", runs / "tiny_seed1.txt")


def as_variant(run, name, seed):
    """Make a run one of another group, with this seed."""
    log = run.with_name(f"{run.name}.txt").rename(run.with_name(f"{name}.txt"))
    edit(log, '"adam_wd": 0.01', '"adam_wd": 0.5')
    edit(log, f'"seed": {run.name[-1]},', f'"seed": {seed},')
    return run.rename(run.with_name(name))


@pytest.mark.parametrize(("seed", "against"), [(2, [2]), (7, [1, 2])])
def test_the_difference_is_from_the_baselines_run_of_that_seed_or_else_its_mean(runs, seed, against):
    other = as_variant(runs / "tiny_seed3", "other", seed)
    losses = {run: [step["train_loss"] for step in events(run, "step")] for run in runs.glob("*") if run.is_dir()}
    axes = panels(runs, baseline="tiny")[0]
    expected = losses[other] - np.mean([losses[runs / f"tiny_seed{number}"] for number in against], axis=0)
    assert axes[BY_STEP].lines[0].get_ydata() == pytest.approx(expected)
    assert len(axes[BY_TIME].lines) == 2  # The other run, and the baseline's zero.
    scores = np.array([read_result(run)["val_bpb"] for run in (runs / "tiny_seed1", runs / "tiny_seed2", other)])
    dots = [x for line in axes[SCORES].lines if line.get_marker() == "o" for x in line.get_xdata()]
    assert sorted(dots) == pytest.approx(sorted(scores - scores[:2].mean()), abs=1e-7)


def test_a_difference_is_taken_where_the_sparser_curve_has_points_and_both_reach():
    dense = np.array([np.arange(1, 10), 1 / np.arange(1, 10)])
    sparse = np.array([[1, 4, 8, 12], [1, 1, 1, 1]])
    assert difference(dense, [sparse]).tolist() == [[1, 4, 8], [0, -0.75, -0.875]]
    assert difference(dense, [np.zeros((2, 0))]).size == difference(np.zeros((2, 0)), [dense]).size == 0


def test_only_what_can_be_subtracted_from_the_baseline_is(tmp_path, capfd):
    base = write_entry(tmp_path / "base")
    tokens = write_entry(tmp_path / "tokens", tokens=40_000_000)
    text = write_entry(tmp_path / "text", val_bytes=170_000_000, lr=0.1)
    axes = panels(base, tokens, text, baseline="base")[0]
    assert BY_STEP not in axes
    assert [label.get_text().split()[0] for label in axes[SCORES].get_yticklabels()] == ["base", "tokens"]
    assert "tokens has other tokens" in (warnings := capfd.readouterr().err) and "text counts other bytes" in warnings
    assert "takes: base, tokens" in refusal(capfd, "plot", base, tokens, "--baseline", "bass")
    assert "only group" in refusal(capfd, "plot", base, "--baseline", "base")


@pytest.mark.parametrize(("count", "name"), [(3, "W" * 200 + "$x^$"), (24, "MATRIX_LR=0.02_WARMDOWN_ITERS=3500")])
def test_the_legend_is_inside_the_picture_and_clear_of_the_panels(count, name, tmp_path):
    entries = [write_entry(tmp_path / f"{name}{index}", (1.2,), lr=index) for index in range(count)]
    figure = draw(entries, entries[0].name)
    figure.draw_without_rendering()
    [legend] = figure.legends
    box = legend.get_window_extent()
    assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    assert all(axes.get_tightbbox().y1 <= box.y0 and axes.bbox.height > 0.9 * figure.dpi for axes in figure.axes)
    assert len({patch.get_facecolor() for patch in legend.get_patches()}) == count


def scalars(folder):
    """As TensorBoard's own reader sees them."""
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    reader = accumulator.EventAccumulator(str(folder)).Reload()
    return {tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def close_to(source, key):
    return [(event["step"], pytest.approx(event[key])) for event in source]


def test_tensorboard_reads_each_figure_once_however_often_it_is_exported(runs, tmp_path, capfd):
    pytest.importorskip("tensorboard")
    run = runs / "tiny_seed1"
    for _ in range(2):
        assert golf(capfd, "export-metrics", run)[:2] == (0, f"{runs / 'tensorboard' / run.name}\n")
    read = scalars(runs / "tensorboard" / run.name)
    assert read["train/grad_norm"] == close_to(events(run, "step"), "grad_norm")
    assert read["val/val_bpb"] == close_to(events(run, "val"), "val_bpb")
    assert read["final/val_bpb"] == [(20, pytest.approx(read_result(run)["val_bpb"]))]
    golf(capfd, "export-metrics", write_entry(tmp_path / "a"), write_entry(tmp_path / "b"), "--out", tmp_path / "board")
    assert scalars(tmp_path / "board/b/train_seed1")["train/train_loss"][0] == (100, pytest.approx(3.2))


def test_follow_keeps_up_with_a_run_through_a_resume_and_ends_with_it(runs, capfd, monkeypatch):
    pytest.importorskip("tensorboard")
    run, log = runs / "tiny_seed1", runs / "tiny_seed1.txt"
    steps, finished = events(run, "step"), log.read_bytes()
    unfinish(run)
    lost = [step | {"train_loss": 99.0} for step in steps[8:10]]
    instalments, seen = [steps[4:8] + lost, steps[8:15], steps[15:]], []
    (run / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps[:4]))

    def train_on(seconds):
        seen.append(len(scalars(runs / "tensorboard" / run.name)["train/train_loss"]))
        with (run / "metrics.jsonl").open("a") as file:
            file.writelines(json.dumps(step) + "\n" for step in instalments.pop(0))
        if not instalments:
            log.write_bytes(finished)

    monkeypatch.setattr(tensorboard.time, "sleep", train_on)
    assert golf(capfd, "export-metrics", run)[0] == 0 and not seen
    assert golf(capfd, "export-metrics", run, "--follow")[0] == 0 and seen == [4, 10, 15]
    assert scalars(runs / "tensorboard" / run.name)["train/train_loss"] == close_to(steps, "train_loss")

"""`golf plot` and `golf export-metrics`, against the metrics.jsonl of real runs."""

import json

import matplotlib.image
import pytest
from entries import golf, refusal, write_entry
from real_runs import copy_of_runs, unfinish
from support import read_result

from golf.runs import tensorboard
from golf.runs.metrics import read_from, surviving
from golf.runs.plot import draw


@pytest.fixture
def runs(dataset, tmp_path):
    return copy_of_runs(dataset, tmp_path / "runs")


def events(run, kind):
    return [
        event for event in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if event["event"] == kind
    ]


def panels(*paths):
    figure = draw(paths)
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

"""Late QAT trains on the grid that is exported."""

import pytest
import torch
from support import SCRIPT, is_block_matrix, local_job, random_model, tiny_config, tiny_env, train

import train_gpt as gpt

TIGHT = {"ARTIFACT_BYTES": SCRIPT.stat().st_size + 34000, "LATE_QAT_THRESHOLD": 0.3, "EVAL_MODE": "plain"}


def levels_of(folder):
    """By block matrix: a row's largest weight over the spacing of its exported values, from the files alone."""
    floats, exported = (gpt.read_model(folder / name)["weights"] for name in ("weights.pt", "model.bin"))
    levels = {}
    for name in filter(is_block_matrix, floats):
        gaps = exported[name].sort(1).values.diff(dim=1)
        spacing = gaps.where(gaps > 0, torch.inf).amin(1)
        levels[name] = (floats[name].abs().amax(1) / spacing).median().item()
    return levels


@pytest.fixture
def trained_levels(monkeypatch):
    """The levels of every grid that a forward pass was rounded to, the rehearsal's aside."""
    seen, cast = set(), gpt.Linear.cast

    def watched(layer, *args):
        if layer.qat is not None and layer.qat[0]:
            seen.add(layer.qat[1].item())
        return cast(layer, *args)

    def step(*args, step=gpt.Loop.step):
        with monkeypatch.context() as patch:
            patch.setattr(gpt.Linear, "cast", watched)
            step(*args)

    monkeypatch.setattr(gpt.Loop, "step", step)
    return seen


def test_under_a_tight_cap_the_export_is_on_the_wider_grid_that_qat_trained_on(dataset, tmp_path, trained_levels):
    result = train(dataset, tmp_path, **TIGHT)
    (levels,) = trained_levels
    assert levels < 31 / 1.3 and 0.995 * TIGHT["ARTIFACT_BYTES"] < result["bytes_total"] <= TIGHT["ARTIFACT_BYTES"]
    assert list(levels_of(tmp_path / "run").values()) == pytest.approx([levels] * 18, rel=0.002)


@pytest.mark.slow
def test_the_grid_outlives_a_pause_and_a_new_export_under_the_same_cap(dataset, tmp_path, trained_levels):
    for _ in range(11):
        assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, RESUME=1, EXIT_AFTER_SECONDS=1e-9, **TIGHT)) == 0
    train(dataset, tmp_path, RESUME=1, **TIGHT)
    weights = tmp_path / "run/weights.pt"
    train(dataset, tmp_path, RUN_ID="again", START_FROM=weights, **TIGHT)
    train(dataset, tmp_path, RUN_ID="roomy", START_FROM=weights)
    (levels,) = trained_levels
    for run, wanted in (("run", levels), ("again", levels), ("roomy", 31)):
        assert list(levels_of(tmp_path / run).values()) == pytest.approx([wanted] * 18, rel=0.002)


def test_a_model_that_has_outgrown_its_grid_still_fits_and_says_so(capsys):
    job = local_job(tiny_config(), gpt.Log())
    model = random_model(job.cfg)
    artifact, _ = gpt.Exporter(job, gpt.weights_of(model), gpt.export_levels(model), {}, {}).export(25000, grid=0.0)
    assert 24900 < len(artifact) <= 25000 and "no longer fits on the grid" in capsys.readouterr().out


def test_no_grid_is_trained_on_for_the_trellis_which_has_none(dataset, tmp_path, trained_levels, capsys):
    train(dataset, tmp_path, EXPORT="trellis", **TIGHT)
    assert not trained_levels and "LATE_QAT_THRESHOLD has no effect" in capsys.readouterr().out

"""Files that commit 3d5d417 wrote, with the logits and scores that it gave for them. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import read_result

import train_gpt as gpt

RELEASED = Path(__file__).parent / "golden/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def run(recipe, out, **settings):
    env = EXPECTED[recipe]["variables"] | {"DATA_PATH": RELEASED / "data", "OUT_DIR": out} | settings
    assert gpt.main({name: str(value) for name, value in env.items()}) == 0
    return read_result(out / recipe)


@pytest.mark.parametrize("name", ["weights.pt", "model.bin"])
@pytest.mark.parametrize("recipe", EXPECTED)
def test_a_stored_model_gives_its_logits(recipe, name):
    stored = torch.load(RELEASED / "logits.pt")
    model, _ = gpt.load_model(RELEASED / recipe / name)
    every_eighth = model(stored["tokens"])[0, :, ::8]
    torch.testing.assert_close(every_eighth, stored["logits"][f"{recipe}/{name}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", EXPECTED)
def test_a_stored_artifact_gives_its_scores(recipe, tmp_path):
    result = run(recipe, tmp_path, START_FROM=RELEASED / recipe / "model.bin")
    for key in ("val_bpb", "artifact_plain_bpb"):
        assert result[key] == pytest.approx(EXPECTED[recipe][key], abs=1e-4)


@pytest.mark.parametrize("recipe", EXPECTED)
def test_a_stored_checkpoint_trains_on_to_the_stored_weights(recipe, tmp_path, capsys):
    shutil.copytree(RELEASED / recipe, tmp_path / recipe, ignore=shutil.ignore_patterns("weights.pt", "model.bin"))
    run(recipe, tmp_path)
    assert "resumed step:11 " in capsys.readouterr().out
    ours, stored = (gpt.read_model(folder / recipe / "weights.pt")["weights"] for folder in (tmp_path, RELEASED))
    torch.testing.assert_close(ours, stored, atol=1e-5, rtol=0)


@pytest.mark.parametrize("recipe", EXPECTED)
def test_the_same_variables_still_train_the_same_model(recipe, tmp_path):
    assert run(recipe, tmp_path)["float_plain_bpb"] == pytest.approx(EXPECTED[recipe]["float_plain_bpb"], abs=1e-3)

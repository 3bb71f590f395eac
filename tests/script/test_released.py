"""Files that released commits wrote, with the logits and scores that they gave. Never write them again.

`window` and `frontier` are from commit 3d5d417, and `contender` from 4a1055f.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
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
    stored = torch.load(RELEASED / ("contender/logits.pt" if recipe == "contender" else "logits.pt"))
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
    result = run(recipe, tmp_path, **{"RECIPE_EDITION": 1} if recipe == "contender" else {})
    assert result["float_plain_bpb"] == pytest.approx(EXPECTED[recipe]["float_plain_bpb"], abs=1e-3)


def test_the_contenders_lora_and_mixer_give_their_scores_and_every_loss(tmp_path):
    result = run("contender", tmp_path, START_FROM=RELEASED / "contender/model.bin")
    assert result["unmixed_bpb"] == pytest.approx(EXPECTED["contender"]["unmixed_bpb"], abs=1e-4)
    ours, stored = (np.load(folder / "contender/losses.npy") for folder in (tmp_path, RELEASED))
    np.testing.assert_allclose(ours, stored, atol=5e-3, rtol=0)


def test_the_contenders_first_edition_has_its_released_values():
    stored = json.loads((RELEASED / "contender/recipe.json").read_text())
    cfg = gpt.Config.from_env({"RECIPE": "contender", "RECIPE_EDITION": "1", "COMPUTE_DTYPE": "float32"})
    values = json.loads(json.dumps(dataclasses.asdict(cfg)))
    assert {name: values[name] for name in stored} == stored

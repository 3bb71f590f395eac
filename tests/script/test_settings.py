"""No setting is ignored in silence."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import SCRIPT, process_env

import train_gpt as gpt

RELEASED = json.loads((Path(__file__).parent / "golden/released/recipes.json").read_text())
KNOBS = {spec.name.upper() for spec in dataclasses.fields(gpt.Config)}


def said(capsys, text, stored=None):
    env = dict(word.split("=", 1) for word in text.split())
    gpt.report_settings(env, gpt.Config.from_env(env, stored), gpt.Log())
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("recipe", RELEASED)
def test_each_recipe_has_its_released_values(recipe):
    cfg = gpt.Config() if recipe == "Config()" else gpt.Config.from_env({"RECIPE": recipe})
    values = json.loads(json.dumps(dataclasses.asdict(cfg)))
    assert {name: values[name] for name in RELEASED[recipe]} == RELEASED[recipe]


def test_the_first_line_names_the_recipe_and_every_override(capsys):
    assert said(capsys, "PATH=/bin") == ["recipe:window overrides: none"]
    assert said(capsys, "RECIPE=frontier SEED=7 TTT_ENABLED=1 TTT_LORA_RANK=8 VE_ENABLED=0") == [
        "recipe:frontier overrides: SEED=7 VE_ENABLED=0 TTT_ENABLED=1 TTT_LORA_RANK=8"
    ]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("TTT_LORA_RANK=80 TTT_EPOCHS=2", "TTT_EPOCHS, TTT_LORA_RANK have no effect, since TTT_ENABLED=0"),
        ("TTT_ENABLED=1 TTT_LORA_RANK=80", "TTT_LORA_RANK has no effect, since TTT_MODE=sgd"),
        ("RECIPE=frontier TTT_ENABLED=1 TTT_LR=1", "TTT_LR has no effect, since TTT_MODE=lora"),
        ("RECIPE=frontier EVAL_STRIDE=64", "EVAL_STRIDE has no effect, since EVAL_MODE=stream"),
        ("LOOP_START=2", "LOOP_START has no effect, since NUM_LOOPS=0"),
        ("EMBED_LR=1", "EMBED_LR has no effect, since TIE_EMBEDDINGS=1"),
        ("WARMDOWN_FRAC=0.5 WARMDOWN_ITERS=9", "WARMDOWN_ITERS has no effect, since WARMDOWN_FRAC is set"),
    ],
)
def test_a_knob_without_effect_is_named_with_the_reason(capsys, settings, warning):
    assert said(capsys, settings)[1:] == [f"WARNING: {warning}."]


def test_under_start_from_the_model_and_training_knobs_are_named(capsys):
    assert said(capsys, "START_FROM=m ROPE_BASE=100 NUM_LAYERS=11 MATRIX_LR=1 EVAL_STRIDE=8", {"num_layers": 11})[
        1:
    ] == [
        "WARNING: ROPE_BASE has no effect, since START_FROM's file sets the model.",
        "WARNING: MATRIX_LR has no effect, since START_FROM skips training.",
    ]


def test_a_pasted_command_gets_one_warning_and_no_wrong_guess(capsys):
    _, warning = said(capsys, "CASEOPS_ENABLED=1 LQER_RANK=4 TTT_O_LORA=1 GPTQ_RESERVE_SECONDS=1 NCCL_NET=Socket")
    assert "GPTQ_RESERVE_SECONDS (here: GPTQ_RESERVE_MS); TTT_O_LORA (no equivalent)" in warning
    assert warning.endswith("They suggest RECIPE=frontier, but this run has window.") and "NCCL" not in warning


def test_the_record_entrys_variables_that_are_no_knobs_are_all_named():
    names = """CASEOPS_ENABLED EMBED_BITS MATRIX_CLIP_SIGMAS MLP_CLIP_SIGMAS COMPRESSOR LQER_ENABLED LQER_ASYM_GROUP
    AWQ_LITE_ENABLED PHASED_TTT_PREFIX_DOCS GLOBAL_TTT_LR TTT_EVAL_SEQ_LEN GPTQ_RESERVE_SECONDS DATA_DIR TTT_O_LORA
    TTT_SHORT_DOC_LEN TTT_MASK TTT_LOCAL_LR_MULT NGRAM_TILT_ENABLED TOKEN_ORDER TOKEN_BOOST ASYM_LOGIT_RESCALE
    GATED_ATTN_QUANT_GATE FUSED_CE_ENABLED TRAIN_SEQ_SCHEDULE_MODE EVAL_INCLUDE_TAIL WINDOW_SIZE SEQS_PER_GPU"""
    (warning,) = gpt.unread_variables(dict.fromkeys(names.split(), "1"), "window")
    assert set(names.split()) <= set(re.findall(r"\w+", warning))


def test_help_lists_every_knob_and_starts_no_run(tmp_path):
    done = subprocess.run(
        [sys.executable, SCRIPT, "--help"], env=process_env({}), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and set(re.findall(r"^  (\w+)=", done.stdout, re.MULTILINE)) == KNOBS
    assert re.search(r"MATRIX_LR=0.025 +Muon's rate", done.stdout) and not list(tmp_path.iterdir())

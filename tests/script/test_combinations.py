"""Seeded combinations of knobs that Config accepts. Each must reach a score, on 1 to 3 processes."""

import math
import os
import random

import pytest
from support import read_result, run_script, tiny_env

import train_gpt as gpt

COMBINATIONS = int(os.environ.get("GOLF_TEST_COMBINATIONS", 3))
VALUES = {
    "RECIPE": list(gpt.RECIPES), "NUM_LAYERS": [1, 2, 4], "MODEL_DIM": [16, 24, 48], "NUM_HEADS": [1, 2, 6],
    "NUM_KV_HEADS": [1, 4], "MLP_MULT": [0.1, 1.7], "ROPE_DIMS": [0, 2], "LOGIT_SOFTCAP": [0, 5],
    "WINDOW_ATTN_LAYERS": ["", "0", "0,2"], "WINDOW_ATTN_SIZE": [0, 1, 1000], "XSA_LAST_N": [0, 1], "VE_DIM": [0, 1],
    "VE_LAYERS": ["", "0"], "BIGRAM_VOCAB_SIZE": [0, 2], "BIGRAM_DIM": [0, 32], "GATE_WINDOW": [1, 16],
    "NUM_LOOPS": [0, 1, 2], "LOOP_START": [0, 1], "LOOP_END": [0, 2], "ENABLE_LOOPING_AT": [0, 0.5, 1],
    "DENSE_SOURCES": ["", "0", "1,0"], "TRAIN_ROW_LEN": [0, 96, 100], "TRAIN_SEQ_SCHEDULE": ["", "2@0.3,8@0.6"],
    "MLP_WD": [0, 0.2], "MUON_MOMENTUM_COOLED": [0, 0.5], "MIXER_LEARN_AT": ["", "1,2000"],
    "MIXER_CANDIDATES": [1, 500], "PARALLEL_START_LAYER": [0, 1], "VAL_LOSS_EVERY": [0, 1, 3],
    "TRAIN_SEQ_LEN": [2, 7, 24, 96], "TRAIN_SEQ_LEN_LONG": [0, 5, 40], "VIRTUAL_GPUS": [1, 2, 3],
    "NUM_GPUS_LONG": [0, 1, 2, 8], "SHUFFLE_SHARDS": [1, 9], "MUON_BACKEND_STEPS": [0, 1, 7], "GRAD_CLIP_NORM": [0, 1],
    "MUON_MOMENTUM_WARMUP_STEPS": [0, 2], "ITERATIONS": [0, 1, 2], "WARMUP_STEPS": [0, 2], "WARMDOWN_ITERS": [0, 100],
    "WARMDOWN_FRAC": [0, 1], "MIN_LR": [0, 1], "EMA_DECAY": [0, 0.999], "SWA_EVERY": [0, 5],
    "LATE_QAT_THRESHOLD": [0, 1], "MAX_WALLCLOCK_SECONDS": [300], "GPTQ_RESERVE_MS": [0, 1], "TRAIN_LOG_EVERY": [0, 1],
    "GPTQ_CALIBRATION_BATCHES": [0, 1], "EVAL_SEQ_LEN": [9, 33, 2000], "EVAL_STRIDE": [5, 9], "TTT_EPOCHS": [0, 1],
    "MAX_EVAL_SECONDS": [0, 0.001], "TTT_CHUNK_TOKENS": [70, 5000], "TTT_LORA_RANK": [1, 40], "TTT_CHUNK_SIZE": [5, 9],
    "TTT_BATCH_SIZE": [1, 3], "MICRO_BATCH_TOKENS": [1, 100], "CHECKPOINT_EVERY_SECONDS": [1e-9],
    "ATTENTION": ["auto", "chunked"], "ARTIFACT_BYTES": [len(gpt.SOURCE) + 60000],
}  # fmt: skip
COMPILING = ("compile", "compile_blocks", "graph_breaks", "fused_mlp")  # Minutes a run. They have tests of their own.
for spec in gpt.fields(gpt.Config):  # Every other switch and choice, new ones too.
    if spec.name not in ("recipe", "attention", *COMPILING) and (spec.type == "bool" or spec.metadata["choices"]):
        VALUES[spec.name.upper()] = list(spec.metadata["choices"]) or [0, 1]
SMALL = {
    "ITERATIONS": 5,
    "LOOP_START": 0,
    "LOOP_END": 0,
    "PARALLEL_START_LAYER": 0,
    "TTT_CHUNK_SIZE": 9,
    "TTT_CHUNK_TOKENS": 256,
}


def valid_settings(rng):
    while True:
        settings = SMALL | {name: rng.choice(values) for name, values in VALUES.items() if rng.random() < 0.4}
        lengths = [int(tiny_env(**settings)[name]) or 1 for name in ("TRAIN_SEQ_LEN", "TRAIN_SEQ_LEN_LONG")]
        lengths[0] = settings.get("TRAIN_ROW_LEN") or lengths[0]
        all_long = lengths[1] > 1 and settings.get("NUM_GPUS_LONG") == settings.get("VIRTUAL_GPUS", 8)
        settings["TRAIN_BATCH_TOKENS"] = settings.get("VIRTUAL_GPUS", 8) * math.lcm(*lengths[all_long:])
        try:
            gpt.Config.from_env(tiny_env(**settings))
        except gpt.UserError:
            continue
        return settings


@pytest.mark.parametrize("seed", range(COMBINATIONS))
@pytest.mark.slow
def test_a_valid_combination_reaches_a_score(dataset, tmp_path, seed):
    settings = valid_settings(random.Random(seed))
    env = tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **settings)
    if processes := {3: 2, 4: 3}.get((seed + 2) % 5):
        done = run_script(env, processes)
        assert done.returncode == 0 and "Traceback" not in done.stderr, (settings, done.stderr[-3000:])
    else:
        assert gpt.main(env) == 0, settings
    assert math.isfinite(read_result(tmp_path / "run")["val_bpb"])

import dataclasses
import math

import pytest
from support import tiny_config, tiny_env

import train_gpt as gpt

WINDOW_VARIABLES = """VOCAB_SIZE=998 MAX_WALLCLOCK_SECONDS=600 ITERATIONS=9000 WARMUP_STEPS=20 WARMDOWN_ITERS=3500
TRAIN_BATCH_TOKENS=786432 TRAIN_SEQ_LEN=2048 TRAIN_SEQ_LEN_LONG=6144 NUM_GPUS_LONG=3 EVAL_SEQ_LEN=6144 EVAL_STRIDE=128
NUM_LAYERS=11 MODEL_DIM=512 NUM_HEADS=8 NUM_KV_HEADS=4 MLP_MULT=3 TIE_EMBEDDINGS=1 ROPE_DIMS=16 LN_SCALE=1
LOGIT_SOFTCAP=30.0 XSA_LAST_N=11 VE_ENABLED=1 VE_DIM=128 VE_LAYERS=9,10 BIGRAM_VOCAB_SIZE=2816 BIGRAM_DIM=112
WINDOW_ATTN_SIZE=512 WINDOW_ATTN_LAYERS=2,4,6,8,10 MATRIX_LR=0.025 SCALAR_LR=0.025 TIED_EMBED_LR=0.035
MUON_MOMENTUM=0.99 MUON_MOMENTUM_WARMUP_START=0.92 MUON_MOMENTUM_WARMUP_STEPS=1500 MUON_WD=0.04 ADAM_WD=0.04
GRAD_CLIP_NORM=0.3 SWA_ENABLED=1 SWA_EVERY=50 LATE_QAT_THRESHOLD=0.15 USE_GPTQ=1 GPTQ_RESERVE_MS=9000 TTT_ENABLED=0"""
PROXY = "VOCAB_SIZE=1024 NUM_LAYERS=4 MODEL_DIM=128 NUM_HEADS=2 NUM_KV_HEADS=1"


def variables(text):
    return dict(word.split("=") for word in text.split())


def test_the_window_recipe_is_its_published_variables():
    env = variables(WINDOW_VARIABLES)
    assert set(env) <= {field.name.upper() for field in dataclasses.fields(gpt.Config)}
    assert gpt.Config.from_env(env) == gpt.Config.from_env({"VOCAB_SIZE": "998"})


@pytest.mark.parametrize(
    ("settings", "published"),
    [
        ("VOCAB_SIZE=998", 27_022_172),
        ("VOCAB_SIZE=1024", 27_038_812),
        ("RECIPE=baseline VOCAB_SIZE=1024", 17_059_912),
        ("RECIPE=frontier VOCAB_SIZE=8192", 35_945_671),
        (f"{PROXY} RECIPE=baseline", 592_136),
        (f"{PROXY} VE_LAYERS=2,3 VE_DIM=96 BIGRAM_DIM=64 WINDOW_ATTN_LAYERS=", 1_016_204),
        (f"{PROXY} RECIPE=frontier LOOP_START=1 LOOP_END=2 NUM_LOOPS=1 PARALLEL_START_LAYER=3", 854_925),
    ],
)
def test_parameter_counts_are_the_peers(settings, published):
    shapes = gpt.weight_shapes(gpt.Config.from_env(variables(settings)))
    assert sum(map(math.prod, shapes.values())) == published


@pytest.mark.parametrize(
    "setting",
    [
        "NUM_LAYERS=many", "NUM_LAYERS=2.5", "NUM_LAYERS=0", "NUM_LAYERS=", "MATRIX_LR=nan", "MATRIX_LR=inf",
        "MATRIX_LR=-1", "EMA_DECAY=1", "SWA_ENABLED=2", "RECIPE=best", "EXPORT=int4", "EVAL_MODE=fast", "NUM_HEADS=5",
        "NUM_KV_HEADS=3", "ROPE_DIMS=3", "ROPE_DIMS=64", "VE_LAYERS=3", "VE_LAYERS=a", "WINDOW_ATTN_LAYERS=-1",
        "TRAIN_BATCH_TOKENS=20", "NUM_GPUS_LONG=9", "EVAL_STRIDE=65", "RUN_ID=a/b", "BIGRAM_VOCAB_SIZE=1",
        "PARALLEL_START_LAYER=3", "MAX_WALLCLOCK_SECONDS=5", "MLP_MULT=0", "SEED=-1",
    ],
)  # fmt: skip
def test_a_bad_value_is_refused_by_name(setting):
    with pytest.raises(gpt.UserError, match=setting.split("=")[0]):
        gpt.Config.from_env(tiny_env(**variables(setting)))


def test_variables_override_the_recipe():
    cfg = gpt.Config.from_env({"RECIPE": "frontier", "MATRIX_LR": " 0.5\r", "WARMDOWN_ITERS": "7", "RUN_ID": ""})
    assert (cfg.matrix_lr, cfg.muon_wd, cfg.run_id) == (0.5, 0.095, "frontier_s1337")
    assert (cfg.warmdown_iters, cfg.warmdown_frac) == (7, 0)


def test_defaults_that_follow_other_knobs():
    assert tiny_config(ADAM_WD=0.5).embed_wd == 0.5
    assert tiny_config(MAX_WALLCLOCK_SECONDS=600).checkpoint_every_seconds == 0
    assert tiny_config(MAX_WALLCLOCK_SECONDS=601).checkpoint_every_seconds == 300


def test_a_saved_shape_wins_and_its_other_settings_yield():
    stored = {"num_layers": 12, "eval_seq_len": 512, "eval_stride": 8}
    cfg = gpt.Config.from_env({"NUM_LAYERS": "20", "EVAL_STRIDE": "16"}, stored)
    assert (cfg.num_layers, cfg.eval_seq_len, cfg.eval_stride) == (12, 512, 16)


def test_near_misses_are_named_and_the_usual_environment_is_not():
    usual = "PATH HOME RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR NNODES PACK TRAIN_SHARDS OMP_NUM_THREADS PYTHON NUM_GPUS"
    warnings = list(gpt.unread_variables(dict.fromkeys([*usual.split(), "WARMDOWN_ITER", "matrix_lr"], "1"), "window"))
    assert [warning.split()[-1] for warning in warnings] == ["WARMDOWN_ITERS?", "MATRIX_LR?"]

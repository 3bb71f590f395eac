"""A recipe's values may be corrected, but what was saved under the earlier ones goes on with those."""

import pytest
import torch
from support import CONTENDER, FRONTIER, local_job, read_result, tiny_config, tiny_env

import train_gpt as gpt

QUICK = {"TTT_ENABLED": 0, "MIXER_ENABLED": 0, "USE_GPTQ": 0, "ITERATIONS": 2}


def test_the_second_edition_has_the_audits_corrections():
    contender, frontier = (gpt.Config.from_env({"RECIPE": name}) for name in ("contender", "frontier"))
    assert contender.mlp_wd == 0 and 0 < contender.dense_lr <= contender.scalar_lr / 4
    assert (frontier.train_row_len, frontier.table_extra_bits, contender.table_extra_bits) == (12288, 2, 2)


@pytest.mark.parametrize(
    "variables",
    [
        {"TRAIN_BATCH_TOKENS": "4096", "TRAIN_SEQ_LEN": "256"},
        {"TRAIN_BATCH_TOKENS": "524288"},
        {"TRAIN_SEQ_LEN": "16384"},
        {"NUM_GPUS_LONG": "3", "TRAIN_SEQ_LEN_LONG": "6144"},
    ],
)
def test_a_batch_that_frontiers_rows_do_not_suit_is_cut_as_it_always_was(variables):
    now, before = (gpt.Config.from_env(variables | {"RECIPE": "frontier", "RECIPE_EDITION": n}) for n in "21")
    assert now.train_row_len == 0
    assert (now._share_lengths, now.train_batch_tokens) == (before._share_lengths, before.train_batch_tokens)


@pytest.mark.parametrize(("edition", "decay"), [(1, 0.115), (2, 0)])
def test_a_run_and_its_model_keep_their_edition_unasked(dataset, tmp_path, edition, decay):
    settings = CONTENDER | QUICK | {"DATA_PATH": dataset, "OUT_DIR": tmp_path}
    assert gpt.main(tiny_env(**settings, RECIPE_EDITION=edition, STOP_AFTER="train")) == 0
    assert gpt.main(tiny_env(**settings, RESUME=1)) == 0
    assert read_result(tmp_path / "run")["config"]["mlp_wd"] == decay
    stored = gpt.read_model(tmp_path / "run/model.bin")["config"]
    assert gpt.Config.from_env({"START_FROM": "model.bin"}, stored).recipe_edition == edition


def test_dense_connections_take_their_own_rate():
    cfg = tiny_config(**CONTENDER, ADAM_WD=0, DENSE_LR=0.003, SCALAR_LR=0.02, GRAD_CLIP_NORM=0)
    model = gpt.GPT(cfg)
    before = {name: weight.clone() for name, weight in gpt.weights_of(model).items()}
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    gpt.Optimizer(model, local_job(cfg)).step(gpt.plan_step(cfg, 0, 0))
    moved = {name: (before[name] - weight).mean().item() for name, weight in gpt.weights_of(model).items()}
    dense = [step for name, step in moved.items() if name.startswith("dense_")]
    assert dense == pytest.approx([0.003] * 8, rel=1e-3)  # AdamW's first step is its rate.
    assert moved["skip_weights"] == pytest.approx(0.02, rel=1e-3)


def test_the_data_seed_moves_the_order_alone(dataset):
    def start(**seeds):
        cfg = tiny_config(DATA_PATH=dataset, **seeds)
        blocks, _ = gpt.Loader(cfg, gpt.Dataset(cfg, gpt.Log(silent=True))).take((0, 0), 8)
        return blocks.tolist(), gpt.initial_weights(cfg)["blocks.0.attn.q.weight"].tolist()

    (order_1, weights_1), (order_2, weights_2) = start(SEED=1), start(SEED=2)
    assert order_1 != order_2 and weights_1 != weights_2
    assert start(SEED=1, DATA_SEED=2) == (order_2, weights_1)


@pytest.mark.parametrize(("by_name", "paired"), [(1, True), (0, False)])
def test_a_wider_mlp_leaves_the_other_first_weights_alone_if_they_follow_their_names(by_name, paired):
    narrow, wide = (gpt.initial_weights(tiny_config(**FRONTIER, INIT_BY_NAME=by_name, MLP_MULT=n)) for n in (4, 5))
    assert torch.equal(narrow["blocks.2.attn.q.weight"], wide["blocks.2.attn.q.weight"]) == paired
    assert not torch.equal(narrow["blocks.2.attn.q.weight"], narrow["blocks.1.attn.q.weight"])


@pytest.mark.parametrize(("weights", "lost", "warns"), [(4e7, 0.011, False), (4e7, 0.013, True), (1e6, 0.04, False)])
def test_a_full_size_export_is_held_to_a_smaller_loss(weights, lost, warns):
    job = local_job(tiny_config())
    scores = {"float_plain_bpb": 1.07, "artifact_plain_bpb": 1.07 + lost, "val_bpb": 1.05, "unmixed_bpb": None}
    gpt.review_result(job, scores | {"model_params": weights, "val_tokens": 1000, "val_bytes": 3000})
    assert any("the export lost" in caution for caution in job.log.cautions) == warns

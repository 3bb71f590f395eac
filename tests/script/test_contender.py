"""The parts of `contender` that are not in the forward pass, which test_model.py holds against its formulas."""

import numpy as np
import pytest
import torch
from support import CONTENDER, VOCAB, local_job, losses_of, random_model, tiny_config, train

import train_gpt as gpt


@pytest.mark.parametrize("seed", range(10))
def test_a_segment_ends_at_a_document_or_a_whole_length_after_its_start(seed):
    rng = np.random.default_rng(seed)
    cfg = tiny_config(**CONTENDER)
    plan = gpt.plan_step(cfg, 0, 0)._replace(seq_len=int(rng.integers(2, 33)))
    blocks = gpt.random_tokens(cfg, 1, 8 * 65, int(rng.integers(40))).reshape(8, 65)
    [batch] = gpt.Trainer(local_job(cfg), gpt.GPT(cfg, 1)).batches(blocks, plan)
    wanted, held = [], 0
    for position, token in enumerate(batch.inputs.flatten().tolist()):
        if position % 64 == 0 or token == 1 or held == plan.seq_len:
            wanted.append(position)
            held = 0
        held += 1
    assert batch.bounds.unique().tolist() == [*wanted, 512]


@pytest.mark.parametrize("doc_mask", [0, 1])
def test_a_back_end_is_told_a_true_limit_on_the_segments_and_loses_nothing_by_it(doc_mask):
    cfg, limits = tiny_config(**CONTENDER, DOC_MASK=doc_mask), set()

    def dense(q, k, v, window, bounds, longest):
        limits.add((longest, bounds.diff().max().item()))
        return gpt.attend_dense(q, k, v, window, bounds)

    losses = []
    for attend in (dense, gpt.attend_chunked):
        trainer, plan = gpt.Trainer(local_job(cfg), random_model(cfg, attend)), gpt.plan_step(cfg, 11, 0)
        losses.append(trainer.backward(trainer.batches(gpt.random_tokens(cfg, 1, 513, 3)[None], plan), plan))
    assert limits == {(32, 32)}
    torch.testing.assert_close(*losses)


def test_the_context_grows_and_the_momentum_cools_as_declared():
    cfg = gpt.Config.from_env({"RECIPE": "contender", "MAX_WALLCLOCK_SECONDS": "0", "ITERATIONS": "10000"})
    plans = {step: gpt.plan_step(cfg, step, 0) for step in (0, 999, 1000, 1500, 5750, 6999, 7000, 9999)}
    assert [plan.seq_len for plan in plans.values()] == [1024] * 2 + [2048] * 4 + [3072] * 2
    momenta = [plans[step].momentum for step in (0, 1500, 5750, 9999)]
    assert momenta == pytest.approx([0.92, 0.99, (0.99 + 0.92) / 2, (0.99 + 3 * 0.92) / 4])


def test_only_the_mlps_take_their_own_decay():
    cfg = tiny_config(**CONTENDER, MATRIX_LR=0.1, MLP_MULT=1, MLP_WD=0.115)  # All matrices but two have one shape.
    model = random_model(cfg)
    before = {name: weight.clone() for name, weight in gpt.weights_of(model).items()}
    gpt.Optimizer(model, local_job(cfg)).step(gpt.plan_step(cfg, 0, 0))
    for name, decay in (("blocks.1.mlp.up.weight", 0.115), ("blocks.1.attn.q.weight", 0.095)):
        torch.testing.assert_close(gpt.weights_of(model)[name], (1 - 0.1 * decay) * before[name])


def test_fresh_adapters_leave_the_losses_as_they_are():
    cfg = tiny_config(**CONTENDER)
    model = random_model(cfg)
    tokens = torch.randint(2, VOCAB, (2, 30), generator=torch.Generator().manual_seed(0))
    batch = gpt.Batch(tokens, tokens.roll(-1, 1), None)
    adapted = gpt.with_adapters(model, cfg, documents=2)
    torch.testing.assert_close(losses_of(adapted, batch), losses_of(model, batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("TRAIN_SEQ_SCHEDULE=16", "a list such as"),
        ("TRAIN_SEQ_SCHEDULE=a@1", "a list such as"),
        ("TRAIN_SEQ_SCHEDULE=8@0.5,16@0.4", "must rise"),
        ("TRAIN_SEQ_SCHEDULE=8@nan", "must rise"),
        ("TRAIN_SEQ_SCHEDULE=64@1", "from 2 to TRAIN_SEQ_LEN=32"),
        ("TRAIN_ROW_LEN=0", "must divide TRAIN_SEQ_LEN=32"),
        ("TRAIN_ROW_LEN=16", "at least TRAIN_SEQ_LEN"),
        ("NUM_GPUS_LONG=1", "needs NUM_GPUS_LONG=0"),
        ("DENSE_SOURCES=2", "before the last"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(gpt.UserError, match=message):
        tiny_config(**CONTENDER | dict([setting.split("=")]))


def test_the_recipe_runs_to_a_score_and_every_weight_learns(dataset, tmp_path):
    awkward = {"TRAIN_SEQ_LEN": 40, "EVAL_SEQ_LEN": 32, "MIXER_LEARN_AT": 1000}  # Rows hold no whole number of those.
    result = train(dataset, tmp_path, **CONTENDER | awkward)
    assert all(result["probes"].values()) and result["val_bpb"] < result["artifact_plain_bpb"]
    assert gpt.load_model(tmp_path / "run/model.bin")[0].cfg.dense_sources == (0, 1)

import pytest
import torch
import torch.nn.functional as F
from naive_model import naive_logits
from support import (
    CONTENDER,
    FRONTIER,
    VOCAB,
    is_block_matrix,
    is_matrix,
    local_job,
    losses_of,
    random_model,
    tiny_config,
)

import train_gpt as gpt

EVERYTHING = FRONTIER | {"VE_ENABLED": 1, "SMEAR_ENABLED": 1}
VARIANTS = {
    "window": {},
    "frontier": FRONTIER,
    "contender": CONTENDER,
    "everything": EVERYTHING | {"MLP_ACTIVATION": "silu"},
    "baseline": {"RECIPE": "baseline", "ROPE_DIMS": 0, "TIE_EMBEDDINGS": 0},
}


def some_tokens(rows=2, length=40):
    tokens = torch.randint(2, VOCAB, (rows, length), generator=torch.Generator().manual_seed(1))
    tokens[:, length // 2] = 1
    return tokens


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("looped", [False, True])
def test_the_forward_pass_matches_the_recipe_written_out(variant, looped):
    model, tokens = random_model(tiny_config(**VARIANTS[variant])), some_tokens(1)
    wanted = naive_logits(model.cfg, gpt.weights_of(model), tokens[0].tolist(), looped)
    torch.testing.assert_close(gpt.softcap(model(tokens, looped=looped), 30)[0], wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_logit_depends_on_a_later_token_or_another_row(variant):
    model, tokens = random_model(tiny_config(**VARIANTS[variant])), some_tokens()
    for position in (1, 17, 39):
        changed = tokens.clone()
        changed[0, position] = 1
        moved = (model(changed) - model(tokens)).abs().amax(-1) > 0
        assert moved[0, position] and not moved[0, :position].any() and not moved[1].any()


def test_under_document_masks_nothing_crosses_a_document_start():
    model, tokens = random_model(tiny_config(**EVERYTHING)), some_tokens()
    torch.testing.assert_close(model(tokens)[:, 20:], model(tokens[:, 20:]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, EVERYTHING | {"NUM_GPUS_LONG": 3}])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_packed_rows_give_the_gradient_of_one_sequence_a_row(settings, ranks):
    def gradient(layout):
        cfg = tiny_config(**settings, MIX_LAYOUT=layout, ATTENTION="fa3", TRAIN_BATCH_TOKENS=1024)
        model, blocks = random_model(cfg), gpt.random_tokens(cfg, 1, 16 * 65, 20).reshape(16, 65)
        for rank in range(ranks):
            trainer = gpt.Trainer(gpt.Job(cfg, gpt.World(torch.device("cpu"), rank, ranks), gpt.Log()), model)
            trainer.backward(trainer.batches(blocks, plan := gpt.plan_step(cfg, 0, 0)), plan)
        assert gpt.packs_sequences(cfg) == (layout == "balanced")
        return gpt.flat_gradient(list(model.parameters()))

    packed, apart = gradient("balanced"), gradient("ranks")
    assert (packed - apart).norm() < 1e-5 * apart.norm()


@pytest.mark.parametrize("gain", [1.0, 0.3])
def test_the_norm_and_its_gradient_match_torch(gain):
    x, direction = torch.randn(2, 5, 7, requires_grad=True), torch.randn(2, 5, 7)
    got, wanted = gpt.Norm.apply(x, gain), gain * F.rms_norm(x, [7], eps=1e-7)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, direction) for out in (got, wanted)))


@pytest.mark.parametrize(
    "switch",
    [
        "WINDOW_ATTN_SIZE=0", "WINDOW_ATTN_SIZE=9", "WINDOW_ATTN_LAYERS=", "XSA_LAST_N=2", "VE_ENABLED=0", "VE_DIM=0",
        "VE_LAYERS=2", "BIGRAM_VOCAB_SIZE=0", "BIGRAM_DIM=0", "SMEAR_ENABLED=0", "SMEAR_GATE_ENABLED=0", "DOC_MASK=0",
        "SPARSE_ATTN_GATE_ENABLED=0", "SPARSE_ATTN_GATE_SCALE=1", "GATE_WINDOW=4", "SKIP_GATES_ENABLED=0",
        "NUM_LOOPS=0", "LOOP_START=1", "LOOP_END=0", "PARALLEL_START_LAYER=0", "PARALLEL_START_LAYER=1", "LN_SCALE=0",
        "ROPE_DIMS=0", "ROPE_BASE=100", "NEGATIVE_SLOPE=0.3", "LOGIT_SOFTCAP=0", "TIE_EMBEDDINGS=0", "MLP_MULT=2",
    ],
)  # fmt: skip
def test_each_switch_changes_the_loss_of_the_same_weights(switch):
    name, value = switch.split("=")
    base, other = (random_model(tiny_config(**EVERYTHING | change)) for change in ({}, {name: value}))
    for key, weight in gpt.weights_of(other).items():
        if (source := gpt.weights_of(base).get(key)) is not None and source.ndim == weight.ndim:
            common = tuple(slice(min(a, b)) for a, b in zip(source.shape, weight.shape))
            weight[common] = source[common]
    batch = gpt.Batch(some_tokens(), some_tokens().roll(-1, 1), None)
    assert (losses_of(base, batch) - losses_of(other, batch)).abs().max() > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_tracing_keeps_every_gradient(traced, dtype):
    cfg = tiny_config(**EVERYTHING | {"NUM_LOOPS": 0}, COMPUTE_DTYPE=dtype)
    tokens, gradients = some_tokens(), []
    for compile_ in (False, True):
        model = random_model(cfg)
        gpt.compiled(gpt.token_losses, compile_)(
            model, gpt.Batch(tokens, tokens, gpt.document_bounds(tokens, 1)), gpt.Pass()
        ).sum().backward()
        gradients.append(gpt.flat_gradient(list(model.parameters())))
    assert (gradients[0] - gradients[1]).norm() < {"float32": 1e-5, "bfloat16": 0.02}[dtype] * gradients[0].norm()


def test_a_float32_model_serves_torch_func_and_any_last():
    model, tokens = random_model(tiny_config()), some_tokens(1, 8)
    functional = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, tokens).square().sum())
    wanted = torch.autograd.grad(model(tokens).square().sum(), model.skip_weights)[0]
    torch.testing.assert_close(functional(gpt.weights_of(model))["skip_weights"], wanted)
    torch.testing.assert_close(model(tokens, last=12), model(tokens))


@pytest.mark.parametrize("cap", [0, 3, 30, 100])
def test_the_loss_and_its_gradient_match_torch(cap):
    torch.manual_seed(0)
    logits, targets = (5 * torch.randn(3, 400, 500)).requires_grad_(), torch.randint(-1, 500, (3, 400))
    capped = cap * torch.tanh(logits / cap) if cap else logits
    wanted = F.cross_entropy(capped.transpose(1, 2), targets, ignore_index=-1, reduction="none")
    got, direction = gpt.fused_loss(logits, targets, cap), torch.randn(3, 400)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, direction) for loss in (got, wanted)))


def saved_for_backward(model, batch):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        losses_of(model, batch).sum().backward()
    return saved


def test_no_float32_logits_are_kept():
    model = random_model(tiny_config(COMPUTE_DTYPE="bfloat16"))
    model.ops = gpt.PLAIN._replace(loss=gpt.KERNELS["loss"])
    saved = saved_for_backward(model, gpt.Batch(some_tokens(), some_tokens(), None))
    assert {tensor.dtype for tensor in saved if tensor.numel() == 80 * VOCAB} == {torch.bfloat16}


def test_recompute_keeps_less_and_gives_the_same_gradient():
    models = [random_model(tiny_config(**EVERYTHING, RECOMPUTE=on)) for on in (0, 1)]
    kept = [sum(x.nbytes for x in saved_for_backward(m, gpt.Batch(some_tokens(), some_tokens(), None))) for m in models]
    assert kept[1] < kept[0] / 3
    torch.testing.assert_close(*(gpt.flat_gradient(list(model.parameters())) for model in models))


@pytest.mark.parametrize("compile_", [0, 1])
@pytest.mark.parametrize("grid", [0, 0.7])
def test_qat_switches_on_with_no_new_graph_and_trains_on_the_export_grid(traced, compile_, grid):
    cfg = tiny_config(COMPILE=compile_, NUM_LAYERS=1, VE_ENABLED=0, WINDOW_ATTN_SIZE=0, NUM_GPUS_LONG=0)
    trainer, plan = gpt.Trainer(local_job(cfg), random_model(cfg)), gpt.plan_step(cfg, 0, 0)
    batches = trainer.batches(gpt.random_tokens(cfg, 1, 513, 2)[None], plan)
    exact = trainer.backward(batches, plan)
    trainer.model.zero_grad()
    trainer.qat_grid = grid
    with torch.compiler.set_stance("fail_on_recompile"):
        rounded = trainer.backward(batches, plan._replace(qat=True))
    exported = gpt.Trainer(local_job(tiny_config(NUM_GPUS_LONG=0)), random_model(cfg))
    for name, weight in gpt.weights_of(exported.model).items():
        if is_block_matrix(name):
            weight.copy_(
                torch.from_numpy(gpt.decode_rows(gpt.RowCoder(weight, None, 31).encode(grid, 0).blob, weight.shape))
            )
    assert abs(rounded - exported.backward(batches, plan)) < 0.1 * abs(rounded - exact)
    torch.testing.assert_close(*(gpt.flat_gradient(list(t.model.parameters())) for t in (trainer, exported)))


def test_initial_weights():
    weights = gpt.initial_weights(tiny_config())
    torch.testing.assert_close(weights["blocks.1.attn.k.weight"] @ weights["blocks.1.attn.k.weight"].T, torch.eye(16))
    assert weights["embed.table.weight"].std() == pytest.approx(0.005, rel=0.05)
    zero = {name.split(".", 2)[-1] for name, weight in weights.items() if is_matrix(name) and not weight.any()}
    assert zero == {"attn.out.weight", "mlp.down.weight", "table.weight"}

"""The trellis spends its bits where errors cost most: what it takes for that cost, and how it shares the bits out."""

import pytest
import torch
from support import levels_by_name, local_job, random_model, tiny_config

import train_gpt as gpt

CALM, TOUCHY = "blocks.0.mlp.up.weight", "blocks.1.mlp.up.weight"


@pytest.mark.parametrize(("cost", "size"), [(16, 1), (1, 4), (9, 0.5)])
def test_a_matrixs_squared_error_falls_with_its_curvature_whatever_its_size(cost, size, tmp_path):
    """Reverse water-filling: the least damage for the bytes is the same damage in every weight."""
    generator = torch.Generator().manual_seed(0)
    calm, touchy = torch.randn(2, 96, 96, generator=generator)
    weights = {CALM: calm, TOUCHY: size * touchy}
    curvature = {CALM: [torch.eye(96)] * 2, TOUCHY: [cost * torch.eye(96)] * 2}  # Each side has the gradient's size.
    exporter = gpt.Exporter(local_job(tiny_config(EXPORT="trellis")), weights, levels_by_name(weights), curvature, {})
    (tmp_path / "model.bin").write_bytes(exporter.export(2 * 96 * 96 * 5 // 8)[0])

    restored = gpt.read_artifact(tmp_path / "model.bin")["weights"]
    errors = {name: (restored[name] - weight).square().mean().item() for name, weight in weights.items()}
    assert errors[CALM] / errors[TOUCHY] == pytest.approx(cost, rel=0.2)  # Steps come in eighths of an octave.


def fisher_traces(model, tokens, names):
    """By matrix, a target's mean squared gradient, over every label with the model's own probability for it."""
    matrices = [model.get_parameter(name) for name in names]
    log_p = (30 * torch.tanh(model(tokens) / 30)).log_softmax(-1)
    traces = torch.zeros(len(names))
    for label in log_p.flatten():
        gradients = torch.autograd.grad(label, matrices, retain_graph=True)
        traces += label.detach().exp() * torch.stack([gradient.square().sum() for gradient in gradients])
    return traces / tokens.numel()


def test_the_curvature_has_the_trace_of_the_fisher_information():
    cfg = tiny_config(VOCAB_SIZE=4, NUM_LAYERS=1, VE_ENABLED=0, WINDOW_ATTN_LAYERS="", TIE_EMBEDDINGS=0)
    model = random_model(cfg).eval()
    gpt.weights_of(model)["head.weight"].mul_(2)  # Sure enough of its guesses that those alone would mislead.
    tokens = torch.randint(4, (1, 12), generator=torch.Generator().manual_seed(0))
    draws = 400
    curvature = gpt.measure_curvature(model, [gpt.Batch(tokens, tokens, None)] * draws, "trellis")

    names = ["head.weight", "blocks.0.mlp.up.weight", "blocks.0.attn.v.weight"]
    measured = torch.stack([curvature[name][1].trace() for name in names]) / draws
    torch.testing.assert_close(measured, fisher_traces(model, tokens, names), rtol=0.2, atol=0)


@pytest.mark.parametrize(("cost", "limit", "extra"), [(4**4, 0, 4), (4**4, 2, 2), (4, 2, 1)])
def test_a_table_gets_a_bit_for_each_fourfold_curvature_up_to_its_limit(cost, limit, extra):
    table = "embed.table.weight"
    weights = dict(zip([CALM, table], torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0))))
    curvature = {CALM: [torch.eye(128)] * 2, table: [cost * torch.ones(128), cost * torch.eye(128)]}
    job = local_job(tiny_config(EXPORT="trellis", TABLE_EXTRA_BITS=limit))
    budget = 2 * 128 * 128 * 5 // 8
    artifact, packed = gpt.Exporter(job, weights, levels_by_name(weights), curvature, {}).export(budget)
    assert 8 * (len(packed[table].blob) - len(packed[CALM].blob)) / 128**2 == pytest.approx(extra, abs=0.15)
    assert 0.995 * budget < len(artifact) <= budget

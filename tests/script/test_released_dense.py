"""Saved models hold dense connections under these names and shapes, so no later script may build others."""

from pathlib import Path

import torch
from naive_model import naive_logits

import train_gpt as gpt

FRONTIER = Path(__file__).parent / "golden/released/frontier/weights.pt"


def dense_shapes(width, streams):
    shapes = {"read.weight": (64, width), "choose": (streams, 64), "bias": (streams,), "scale": (width,)}
    return {f"{place}.{name}": shape for place in ("dense_last", "dense_head") for name, shape in shapes.items()}


def test_a_saved_model_with_dense_connections_opens_and_gives_the_logits_of_its_formulas(tmp_path):
    saved = gpt.read_model(FRONTIER)
    saved["config"]["dense_sources"] = (0, 1)
    generator = torch.Generator().manual_seed(0)
    for name, shape in dense_shapes(saved["config"]["model_dim"], streams=4).items():  # With the stream and the input.
        saved["weights"][name] = 0.2 * torch.randn(shape, generator=generator)
    gpt.save_state(tmp_path / "weights.pt", "golf-weights", saved)

    model, _ = gpt.load_model(tmp_path / "weights.pt")
    tokens = [1, 17, 40, 17, 99, 5]
    logits = gpt.softcap(model(torch.tensor([tokens]))[0], 30)
    torch.testing.assert_close(logits, naive_logits(model.cfg, saved["weights"], tokens, True), atol=1e-3, rtol=0)

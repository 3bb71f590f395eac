import copy

import pytest
import torch
from support import FRONTIER, is_block_matrix, local_job, random_model, tiny_config

import train_gpt as gpt


@pytest.mark.parametrize("settings", [{}, FRONTIER, {"TIE_EMBEDDINGS": 0}])
def test_every_parameter_has_exactly_one_optimiser(settings):
    model = random_model(tiny_config(**settings))
    optimizer = gpt.Optimizer(model, local_job(model.cfg))
    adamw, *muons = optimizer.updaters
    muon = [weight for stack in muons for weight in stack.weights.values()]
    adam = [weight for group in adamw.inner.param_groups for weight in group["params"]]
    assert sorted(map(id, muon + adam)) == sorted(map(id, model.parameters()))
    assert len(muon) == 6 * model.cfg.num_layers


def test_steps_match_torchs_own_muon_and_adamw():
    cfg = tiny_config(EMBED_WD=0.3, GRAD_CLIP_NORM=50)
    ours = random_model(cfg)
    theirs, start = copy.deepcopy(ours), gpt.host_copy(gpt.weights_of(ours))
    named = dict(theirs.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.startswith("blocks") and name.endswith("weight")]
    tables = [named.pop(name) for name in list(named) if "table" in name]
    groups = [{"params": tables, "lr": 0.035 / 2, "weight_decay": 0.3}, {"params": list(named.values())}]
    references = [
        torch.optim.Muon(matrices, lr=0.025 / 2, weight_decay=0.04, momentum=0.9),
        torch.optim.AdamW(groups, lr=0.025 / 2, weight_decay=0.04, betas=(0.9, 0.95)),
    ]
    optimizer = gpt.Optimizer(ours, local_job(cfg))
    torch.manual_seed(0)
    for scale in (1, 0.1, 3):  # The middle one is under the clipping limit.
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = scale * torch.randn_like(a)
            b.grad = a.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 50)
        torch.testing.assert_close(optimizer.step(gpt.plan_step(cfg, 0, 0)._replace(lr_scale=0.5, momentum=0.9)), norm)
        for reference in references:
            reference.step()
    for name, got in gpt.weights_of(ours).items():
        wanted = gpt.weights_of(theirs)[name]
        allowed = 0.05 if is_block_matrix(name) else 1e-4  # torch's Muon iterates in bfloat16.
        assert (got - wanted).norm() < allowed * (wanted - start[name]).norm(), name


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
@pytest.mark.parametrize(("polar", "tolerance"), [(0, 0.35), (1, 0.16)])
def test_orthogonalising_keeps_directions_and_levels_singular_values(shape, polar, tolerance):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    inner = u.mT @ gpt.orthogonalise(x, tiny_config(MUON_POLAR_EXPRESS=polar)) @ vh.mT
    assert (inner - torch.eye(16)).abs().max() < tolerance


def test_row_normalising_ignores_the_scale_of_rows():
    x, scales = torch.randn(1, 16, 48), torch.logspace(-2, 2, 16)[:, None]
    on, off = (tiny_config(MUON_ROW_NORMALIZE=switch) for switch in (1, 0))
    torch.testing.assert_close(gpt.orthogonalise(x * scales, on), gpt.orthogonalise(x, on), atol=1e-4, rtol=0)
    assert (gpt.orthogonalise(x * scales, off) - gpt.orthogonalise(x, off)).abs().max() > 0.1

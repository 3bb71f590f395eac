"""Under document masks, a step's rows go to the ranks by what their attention costs."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import CONTENDER, FRONTIER, random_model, tiny_config

import train_gpt as gpt

BOS = 1


def naive_tiles(row, longest):
    """Count the tiles of each sequence one by one."""
    starts = [at for at in range(len(row)) if at == 0 or row[at]]
    total = 0
    for start, end in itertools.pairwise([*starts, len(row)]):
        for first in range(start, end, longest):
            side = math.ceil(min(longest, end - first) / 128)
            total += sum(1 for query in range(side) for key in range(side) if key <= query) + side
    return total


@pytest.mark.parametrize("seed", range(5))
def test_a_rows_cost_is_the_count_of_its_tiles(seed):
    rng = np.random.default_rng(seed)
    starts = rng.random((6, 3000)) < rng.choice([0, 0.0005, 0.002, 0.05], (6, 1))
    longest = int(rng.integers(100, 3001))
    assert gpt.attention_costs(starts, longest).tolist() == [naive_tiles(row, longest) for row in starts]


def batches_by_rank(cfg, blocks, ranks):
    jobs = [gpt.Job(cfg, gpt.World(torch.device("cpu"), rank, ranks), gpt.Log(silent=True)) for rank in range(ranks)]
    return [gpt.rank_batches(job, blocks, gpt.plan_step(cfg, cfg.iterations, 0), BOS) for job in jobs]


def text(cfg, mean_length, seed=0):
    """Documents whose lengths are as skewed as the web's."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(2, cfg.vocab_size, cfg.train_batch_tokens + 1)
    starts = rng.lognormal(math.log(mean_length) - 0.6, 1.1, len(tokens)).cumsum().astype(int)
    tokens[starts[starts < len(tokens)]] = BOS
    return tokens[None]


@pytest.mark.parametrize("ranks", [2, 3, 8, 20])
@pytest.mark.parametrize("recipe", [FRONTIER, CONTENDER], ids=["frontier", "contender"])
def test_ranks_keep_their_shapes_and_share_the_loss_of_one(recipe, ranks):
    cfg = tiny_config(**recipe, MICRO_BATCH_TOKENS=128)
    blocks, model = text(cfg, 20), random_model(cfg)
    dealt = batches_by_rank(cfg, blocks, ranks)
    for rank, batches in enumerate(dealt):
        assert [batch.inputs.shape for batch in batches] == [at.shape for at in gpt.plan_microbatches(cfg, rank, ranks)]

    def rows_and_loss(hands):
        batches = list(itertools.chain(*hands))
        rows = sorted(row for batch in batches for row in batch.inputs.tolist())
        return rows, sum(gpt.token_losses(model, batch, gpt.Pass()).sum().item() for batch in batches)

    rows, loss = rows_and_loss(batches_by_rank(cfg, blocks, 1))
    assert rows_and_loss(dealt) == (rows, pytest.approx(loss, rel=1e-6))


def test_at_full_size_the_slowest_rank_is_within_two_percent_of_the_mean():
    def excess(layout, seed):
        cfg = gpt.Config.from_env({"RECIPE": "contender", "VOCAB_SIZE": "99", "MIX_LAYOUT": layout})
        hands = batches_by_rank(cfg, text(cfg, 880, seed), 8)
        sides = [(torch.cat([batch.bounds.diff() for batch in hand]) / 128).ceil() for hand in hands]
        tiles = np.array([(side * (side + 3)).sum() for side in sides])
        return tiles.max() / tiles.mean() - 1

    assert max(excess("balanced", seed) for seed in range(3)) < 0.02 < min(excess("ranks", seed) for seed in range(3))

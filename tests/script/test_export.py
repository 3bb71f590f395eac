import hashlib
import itertools
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import levels_by_name, local_job, random_model, tiny_config

import train_gpt as gpt

METHODS = ["int6", "trellis"]
NAME = "blocks.0.mlp.up.weight"
GOLDEN = Path(__file__).parent / "golden"


def export(weights, method, budget=10**9, curvature=None, log=None):
    job = local_job(tiny_config(EXPORT=method, ARTIFACT_BYTES=budget), log)
    return gpt.Exporter(job, weights, levels_by_name(weights), dict(curvature or {}), {}).export(budget)


def reload(artifact, tmp_path):
    (tmp_path / "model.bin").write_bytes(artifact)
    return gpt.read_artifact(tmp_path / "model.bin")["weights"]


def correlated(size, seed):
    mix = torch.randn(size, size, generator=torch.Generator().manual_seed(seed)) * torch.logspace(-1.5, 0, size)
    return mix @ mix.T


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_finds_the_best_of_all_paths(seed):
    targets, successors = np.random.default_rng(seed).normal(0, 3, 9).astype(np.float32), gpt.trellis_successors()

    def cost(parities):
        state = total = 0
        for target, parity in zip(targets, parities):
            total += min((target - 2 * k - state % 2) ** 2 for k in range(-20 + parity, 20, 2))
            state = successors[state, parity]
        return total

    levels = gpt.jitted(gpt.viterbi)(targets, gpt.trellis_branches())
    assert ((targets - levels) ** 2).sum() == pytest.approx(
        min(map(cost, itertools.product((0, 1), repeat=9))), rel=1e-5
    )


def round_trellis(weight, step, left, right):
    arguments = (weight, np.full_like(weight, step), left, right, gpt.trellis_branches(), gpt.jitted(gpt.viterbi))
    return gpt.jitted(gpt.round_trellis)(*arguments)


def test_the_trellis_closes_most_of_the_gap_to_the_gaussian_bound():
    def gap(error, codes):
        shares = np.unique(codes, return_counts=True)[1] / codes.size
        return 10 * np.log10((error**2).mean()) - 6.02 * (shares * np.log2(shares)).sum()

    weight, eye = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32), np.eye(512, dtype=np.float32)
    levels, _ = round_trellis(weight, 0.18, eye, eye)
    plain = np.rint(weight / 0.36)
    assert gap(weight - 0.36 * plain, plain) == pytest.approx(1.6, abs=0.05)  # Uniform rounding's loss at 3.5 bits.
    assert 0 < gap(weight - 0.18 * levels, levels >> 1) < 0.5  # Eight states would reach 0.6 dB.
    assert (gpt.replay_levels(levels >> 1) == levels).all()


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_the_whole_blob_is_close_to_the_gaussian_bound_at_low_rates_too(bits):
    """Shannon's, for errors that are unbiased. A coder that ignores the states wastes 0.24, 0.14 and 0.10 bits."""
    weight = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    coder = gpt.TrellisCoder(weight, None, 0)
    packed = coder.encode(coder.coarseness_for(bits), 0)
    error = gpt.DECODERS[packed.kind](packed.blob, [256, 512]) - weight.numpy()
    bound = np.log2(1 + 1 / (error**2).mean()) / 2
    assert 0 < 8 * len(packed.blob) / weight.numel() - bound < 0.075


def test_a_vector_that_all_tokens_share_costs_a_table_next_to_nothing():
    """Coded with the rest, one as large as the tokens' own would cost 0.4 bits a weight."""
    generator = torch.Generator().manual_seed(0)
    own = torch.randn(2048, 64, generator=generator)

    def excess_bits(table):
        packed = gpt.TrellisCoder(table, None, 0).encode(-3, 0)
        error = gpt.DECODERS[packed.kind](packed.blob, [2048, 64]) - table.numpy()
        return 8 * len(packed.blob) / table.numel() + np.log2(error.std())

    assert excess_bits(own + torch.randn(64, generator=generator)) == pytest.approx(excess_bits(own), abs=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_any_factors_come_back(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 50, len(gpt.FACTOR_GRAINS))
    factors = [
        grain * np.rint(rng.integers(-500, 500) + rng.choice([0, 1, 50]) * rng.normal(size=count)).astype("<i2")
        for grain, count in zip(gpt.FACTOR_GRAINS, counts)
    ]
    coder = gpt.library("constriction").stream.stack.AnsCoder()
    decoded = gpt.decode_factors(coder, gpt.encode_factors(coder, factors), counts)
    assert [factor.tolist() for factor in decoded] == [factor.tolist() for factor in factors]
    assert coder.is_empty()


def test_two_sided_rounding_leaves_the_residual_that_it_reports():
    weight = np.random.default_rng(0).normal(size=(20, 31)).astype(np.float32)
    (left, reach), (right, _) = (gpt.factorise(correlated(n, n), 0.01, []) for n in weight.shape)
    damped = correlated(20, 20) + 0.01 * correlated(20, 20).diagonal().mean() * torch.eye(20)
    torch.testing.assert_close(left.T @ (left / reach[:, None] ** 2), damped, atol=1e-4, rtol=1e-4)
    levels, residual = round_trellis(weight, 0.1, left.numpy(), right.numpy())
    np.testing.assert_allclose(left.numpy() @ (weight - 0.1 * levels) @ right.numpy().T, residual, atol=1e-4)
    assert np.abs(residual).max() <= 0.2


def test_gptq_matches_the_papers_algorithm():
    weight, hessian = torch.randn(8, 150, generator=torch.Generator().manual_seed(0)), correlated(150, 1)
    steps, order = gpt.row_steps(weight, 31), hessian.diagonal().argsort(descending=True)
    damped = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(150)).double()[order][:, order]
    upper, rest, codes = (
        torch.linalg.cholesky(damped.inverse(), upper=True),
        weight[:, order].double(),
        torch.zeros(8, 150),
    )
    for j in range(150):
        codes[:, order[j]] = code = (rest[:, j] / steps[:, 0]).round().clamp(-31, 31)
        rest[:, j:] -= ((rest[:, j] - code * steps[:, 0]) / upper[j, j])[:, None] * upper[j, j:]
    assert (gpt.RowCoder(weight, [hessian], 31).codes_on(steps) == codes).float().mean() > 0.99


def test_curvature_lowers_the_damage_at_equal_bytes_and_predicts_it(tmp_path):
    weights, (g, h) = (
        {NAME: torch.randn(96, 64, generator=torch.Generator().manual_seed(0))},
        (correlated(96, 1), correlated(64, 2)),
    )

    def damage(method, curvature, damping=0.0):
        left, right = (side + damping * side.diagonal().mean() * torch.eye(len(side)) for side in (g, h))
        artifact, packed = export(weights, method, 3600, curvature)
        error = reload(artifact, tmp_path)[NAME] - weights[NAME]
        return (error.T @ left @ error @ right).trace().item() / h.trace().item() / 2, packed[NAME].damage

    measured, predicted = damage("trellis", {NAME: [g, h]})
    assert measured < 0.7 * damage("int6", {NAME: [h]})[0] < 0.7 * 0.7 * damage("int6", None)[0]
    assert measured < 0.5 * damage("trellis", None)[0]
    assert predicted == pytest.approx(damage("trellis", {NAME: [g, h]}, gpt.GRADIENT_DAMPING)[0], rel=1e-3)


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_a_tables_curvature_is_the_diagonal_of_the_whole_and_rounds_like_it(shape):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator, requires_grad=True)
    grads = torch.randn(5, *shape, generator=generator) * torch.logspace(-2, 0, shape[0])[:, None]
    g, h = gpt.gradient_curvature({NAME: weight}, ((weight * grad).sum() for grad in grads))[NAME]
    table = gpt.gradient_curvature({NAME: weight}, ((weight * grad).sum() for grad in grads), [NAME])[NAME]
    torch.testing.assert_close(table, [g.diagonal(), h])
    ours, whole = (gpt.TrellisCoder(weight.detach(), [rows, h], 0) for rows in (table[0], table[0].diag()))
    assert ours.encode(-2, ours.offset).checksum == whole.encode(-2, ours.offset).checksum


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_table_with_no_usable_curvature_is_rounded_without(value, tmp_path, capsys):
    weights = {NAME: torch.randn(16, 8)}
    artifact, _ = export(weights, "trellis", curvature={NAME: [torch.full([16], value), torch.eye(8)]}, log=gpt.Log())
    assert "identity" in capsys.readouterr().out
    assert (reload(artifact, tmp_path)[NAME] - weights[NAME]).norm() < 0.06 * weights[NAME].norm()


def test_only_tables_have_a_diagonal_for_their_rows(calibrated):
    diagonal = {name for name, (rows, _) in calibrated[1]["trellis"].items() if rows.ndim == 1}
    assert diagonal == {"embed.table.weight", "embed.bigram.table.weight", "value_embed.table.weight"}


def awkward_matrices(seed):
    rng = np.random.default_rng(seed)
    weight = torch.from_numpy(rng.normal(size=rng.integers(1, 40, 2)) * 10.0 ** rng.integers(-12, 6)).float()
    outlier, dead = weight.clone(), weight.clone()
    outlier[0, 0], dead[0] = 1e4 * weight.abs().max(), 0
    variants = {
        "plain": weight,
        "outlier": outlier,
        "dead": dead,
        "zero": 0 * weight,
        "same": torch.full_like(weight, -3),
    }
    return {f"blocks.{name}.weight": matrix for name, matrix in variants.items()} | {"gain": torch.tensor([1.5, -0.25])}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(12))
def test_any_matrix_comes_back_close(method, seed, tmp_path):
    weights = awkward_matrices(seed)
    m, n = weights["blocks.plain.weight"].shape
    sides = [correlated(m, seed), correlated(n, seed)]
    sides[0][0], sides[0][:, 0] = 0, 0  # A row that no gradient reached.
    curvature = dict.fromkeys(("blocks.plain.weight", "blocks.dead.weight"), sides[method == "int6" :])
    restored = reload(export(weights, method, curvature=curvature if seed % 2 else None)[0], tmp_path)
    for name, weight in weights.items():
        assert (restored[name] - weight).double().norm() <= 0.06 * weight.double().norm(), name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("corner", "note"), [(-0.3, "times the damping"), (-15.0, "identity"), (torch.nan, "identity"), (None, "identity")]
)
def test_bad_curvature_is_damped_or_replaced_and_logged(method, corner, note, tmp_path, capsys):
    weights, side = {NAME: torch.randn(16, 16)}, torch.eye(16) * (corner is not None)
    side[3, 3] = corner or 0
    artifact, _ = export(weights, method, curvature={NAME: [side, side]}, log=gpt.Log())
    assert f"WARNING: {NAME}: curvature" in (output := capsys.readouterr().out) and note in output
    assert (reload(artifact, tmp_path)[NAME] - weights[NAME]).norm() < 0.06 * weights[NAME].norm()


@pytest.fixture(scope="module")
def calibrated():
    model = random_model(tiny_config(MODEL_DIM=96, NUM_LAYERS=2, VE_LAYERS=1))
    tokens = [gpt.random_tokens(model.cfg, 1, 257, i)[None] for i in range(6)]
    batches = [gpt.make_batch(*gpt.cut_sequences(some, 32), None, torch.device("cpu")) for some in tokens]
    return gpt.weights_of(model), {method: gpt.measure_curvature(model, batches, method) for method in METHODS}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bits", np.linspace(2, 6, 10))
def test_the_artifact_lands_just_under_any_cap(calibrated, method, bits):
    weights, curvature = calibrated
    cap = int(bits * sum(weight.numel() for weight in weights.values()) / 8)
    natural = len(export(weights, method, 10**9, curvature[method])[0])  # Past it, int6 has no use for more bytes.
    assert 0.998 * min(cap, natural) <= len(export(weights, method, cap, curvature[method])[0]) <= cap


@pytest.mark.parametrize("method", METHODS)
def test_the_size_promised_before_training_is_met_and_less_is_an_error(calibrated, method):
    weights, curvature = calibrated
    least = gpt.smallest_artifact(gpt.outline(tiny_config(MODEL_DIM=96, NUM_LAYERS=2, VE_LAYERS=1)))
    assert len(export(weights, method, least, curvature[method])[0]) <= least
    with pytest.raises(gpt.UserError, match="ARTIFACT_BYTES"):
        export({NAME: weights[NAME]}, method, 500)


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(gpt.UserError, match="not finite"):
        export({NAME: torch.full((2, 2), torch.nan)}, "int6")


@pytest.mark.parametrize("method", METHODS)
def test_a_flipped_or_missing_byte_is_refused(method, tmp_path):
    artifact, rng = export(awkward_matrices(0), method)[0], np.random.default_rng(0)
    for at in [*range(16), *rng.integers(len(artifact), size=60)]:
        flipped = artifact[:at] + bytes([artifact[at] ^ 1 << rng.integers(8)]) + artifact[at + 1 :]
        for damaged in (flipped, artifact[:at], artifact[:at] + artifact[at + 1 :]):
            with pytest.raises(gpt.UserError, match=r"model\.bin"):
                reload(damaged, tmp_path)


def sealed(body):
    return body + hashlib.sha256(body).digest()[:16]


@pytest.mark.parametrize("method", METHODS)
def test_damage_under_a_valid_seal_never_gives_wrong_weights(method, tmp_path):
    artifact, refused = export({NAME: torch.randn(9, 14)}, method)[0], 0
    wanted = reload(artifact, tmp_path)[NAME]
    for at in range(12, len(artifact) - 16):
        try:
            got = reload(sealed(artifact[:at] + bytes([artifact[at] ^ 0x44]) + artifact[at + 1 : -16]), tmp_path)
            assert (got[NAME] == wanted).all()
        except gpt.UserError:
            refused += 1
    assert refused > len(artifact) / 2


@pytest.mark.parametrize(("version", "message"), [(1, "absurd"), (2, "absurd"), (3, "format version 3")])
def test_an_absurd_size_or_a_newer_version_is_refused(version, message, tmp_path):
    header = zlib.compress(json.dumps({"tensors": [[NAME, [10**6, 10**6], "zero", 0]], "checksum": ""}).encode())
    with pytest.raises(gpt.UserError, match=message):
        reload(sealed(gpt.PREAMBLE.pack(b"GOLF", version, len(header)) + header), tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["int6.bin", "trellis.bin", "trellis2.bin", "weights.pt"])
def test_stored_files_of_every_version_decode_to_the_same_bits_for_ever(name, threads):
    """Never write these files again: they stand for what users have stored."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    model, _ = gpt.load_model(GOLDEN / name)
    torch.set_num_threads(before)
    decoded = b"".join(weight.numpy().tobytes() for weight in gpt.weights_of(model).values())
    assert hashlib.sha256(decoded).hexdigest() == json.loads((GOLDEN / "decoded.json").read_text())[name]

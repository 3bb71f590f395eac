"""The benchmarks and the doctor run and measure the right things. No test here asserts a speed."""

import json
import subprocess

import pytest
import torch
from support import is_block_matrix, launcher, local_job, process_env, tiny_config, tiny_env, train

import train_gpt as gpt
from golf import cli
from golf.bench import doctor, timing
from golf.bench.records_method import export_like_records
from golf.bench.stock import StockTrainer


@pytest.fixture
def golf(monkeypatch, capsys, tmp_path):
    def call(*words, status=0, **settings):
        for name, value in process_env(tiny_env(RECIPE="window", OUT_DIR=tmp_path, **settings)).items():
            monkeypatch.setenv(name, value)
        capsys.readouterr()
        assert cli.main([*map(str, words), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return call


def test_step_times_both_stacks_and_writes_a_trace(golf, tmp_path):
    report = golf("bench", "step", "--repeats", 1, "--profile", tmp_path / "trace.json")
    assert [row["stack"] for row in report["rows"]] == ["ours", "stock"]
    assert all(row["peak_mb"] > 0 for row in report["rows"]) and report["tokens"] == 512
    assert list(report["parts_ms"]) == ["forward", "backward", "optimiser", "data"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_the_stock_stack_has_our_matrices_and_our_window():
    cfg = tiny_config(NUM_LAYERS=1, VE_ENABLED=0, WINDOW_ATTN_LAYERS=0)
    model = StockTrainer(local_job(cfg)).model
    ours = sum(a * b for a, b in (s for name, s in gpt.weight_shapes(cfg).items() if is_block_matrix(name)))
    assert sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2) == ours
    tokens = torch.arange(20)[None]
    moved = (model(tokens).logits - model(tokens.where(tokens != 3, 99)).logits).abs().amax(-1)[0] > 0
    assert moved.nonzero()[:, 0].tolist() == list(range(3, 3 + cfg.window_attn_size + 1))


def test_the_flop_count_matches_torchs():
    from torch.utils.flop_counter import FlopCounterMode

    cfg = tiny_config(VE_ENABLED=0, BIGRAM_DIM=0, WINDOW_ATTN_SIZE=0)
    model = gpt.GPT(cfg, attend=lambda q, k, v, *_: q + (k + v).repeat(1, 1, 2, 1))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 64, dtype=torch.int64)).sum().backward()
    causal_attention = 3 * cfg.num_layers * 2 * 64 * 64 * cfg.model_dim
    assert gpt.sequence_flops(cfg, 64) == counter.get_total_flops() + causal_attention


def test_peak_memory_counts_what_is_held_at_once():
    def work():
        for _ in range(3):
            torch.zeros(10**6).add(1)

    assert timing.peak_bytes(gpt.World(torch.device("cpu")), work) == pytest.approx(8e6, rel=0.01)


def test_attention_covers_each_case_and_a_windows_memory_is_linear(golf):
    rows = golf("bench", "attention", "--repeats", 1, "--lengths", 64)["rows"]
    assert len({(row["window"], row["documents"], row["backend"]) for row in rows}) == 8
    rows = golf("bench", "attention", "--repeats", 1, "--window-only", "--lengths", 400, 4000, MODEL_DIM=256)["rows"]
    short, long = (row["peak_mb"] for row in rows if row["backend"] == "chunked")
    assert 5 * short < long < 12 * short


def test_layout_times_each_kind_of_rank(golf):
    rows = golf("bench", "layout", "--repeats", 1, TRAIN_BATCH_TOKENS=4096)["rows"]
    kinds = [(row["layout"], row["work"], row["ranks"]) for row in rows]
    assert kinds == [("ranks", "16 x 32", 5), ("ranks", "8 x 64", 3), ("balanced", "10 x 32 + 3 x 64", 8)]


@pytest.mark.slow
def test_comm_measures_the_three_collectives(capsys):
    command = [*launcher(2), "-m", "golf", "bench", "comm", "--json"]
    output = subprocess.run(command, env=process_env(tiny_env()), capture_output=True, text=True, check=True).stdout
    rows = json.loads(output[output.index("{\n") :])["rows"]
    assert {row["collective"] for row in rows} == {"all_reduce", "reduce_scatter", "all_gather"}
    assert cli.main(["bench", "comm"]) == 2 and "torchrun" in capsys.readouterr().err


@pytest.mark.slow
def test_export_compares_at_equal_bytes_and_trellis_wins(golf, dataset, tmp_path):
    train(dataset, tmp_path, MODEL_DIM=64, ITERATIONS=30)
    few = ["--calibration-batches", 12, "--held-out-batches", 2]
    rows = golf("bench", "export", tmp_path / "run/weights.pt", "--data", dataset, "--blocks-only", *few)["rows"]
    records, _, int6, trellis = rows
    assert all(0.995 * records["bytes"] < row["bytes"] <= records["bytes"] for row in (int6, trellis))
    assert 0 < trellis["kl"] < 0.5 * records["kl"]


def test_the_peer_takes_its_published_rate_and_its_clamp_matters_only_to_outliers():
    weight = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0))
    weight[0, 0], name = 40, "blocks.0.mlp.up.weight"
    (clamped, size), (free, _) = (
        export_like_records({name: weight}, {name: 31}, {}, 3.5, clamp) for clamp in (True, False)
    )
    assert 8 * size / weight.numel() == pytest.approx(3.5, abs=0.08)
    assert (clamped[name] != free[name]).sum() == 1 and free[name][0, 0] == pytest.approx(40, abs=0.3)


@pytest.mark.slow
def test_the_doctor_passes_a_sound_machine_and_tunes_it(golf, dataset):
    report = golf("doctor", "--tune", DATA_PATH=dataset)
    status = {finding["check"]: finding["status"] for finding in report["findings"]}
    assert [status[check] for check in ("attention chunked", "matrix cpu", "data", "steps")] == ["ok"] * 4
    best = min(report["tuning"]["trials"], key=lambda trial: trial["step_ms"])
    assert len(report["tuning"]["trials"]) == 2 and report["tuning"]["fastest"] == best["settings"]


def test_the_doctor_finds_bad_data_and_a_slow_gpu(golf, tmp_path):
    findings = golf("doctor", status=1, DATA_PATH=tmp_path)["findings"]
    assert [finding["check"] for finding in findings if finding["status"] == "FAULT"] == ["data"]
    speeds = {"cuda:0": 700e12, "cuda:1": 550e12}
    assert [finding.status for finding in doctor.judge_speeds(speeds, 989e12)] == ["ok", "FAULT"]

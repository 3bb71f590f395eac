"""The CUDA path's checks, and the tool's own. tests/h100/run collects them; an ordinary pytest does not."""

import json
import os
import subprocess
from pathlib import Path

import assemble
import compiler
import cost
import device
import driver
import flash_attn_interface
import lower
import machine
import pytest
import torch
import triton
import triton.language as tl
from device import DEVICE

HERE = Path(__file__).parent
MODES = {  # Each recipe's own evaluation, and every other one with some recipe.
    "baseline": ["plain", "sgd"],
    "window": ["sliding", "stream", "mixer"],
    "frontier": ["stream", "lora"],
    "contender": ["plain", "lora and mixer"],
}
FORGOTTEN_DEVICE = """
sound_loss = training_loss

def training_loss(*args, **kwargs):
    losses, figures = sound_loss(*args, **kwargs)
    return losses * torch.ones(losses.shape), figures  # On the host, where a CPU run has everything.
"""


def tool(name, *arguments, **variables):
    command = [HERE / name, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


@pytest.fixture
def launches():
    machine.pretend()
    with device.attached(), DEVICE.recording() as recorded:
        yield recorded


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda:0")


@pytest.mark.parametrize("recipe", sorted(driver.TWO_LAYERS))  # In this order two workers share them evenly.
def test_every_graph_lowers_with_no_spill_and_within_its_bytes(recipe):
    done = tool("lower", recipe, "--modes", *MODES[recipe])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("assembled") == lower.HEAVIEST
    assert [mode for mode in MODES[recipe] if f"lowered {mode} evaluation" not in done.stdout] == []


def test_every_evaluation_is_lowered_with_some_recipe():
    assert set().union(*MODES.values()) == set(driver.EVALUATIONS)


def test_a_fault_that_only_cuda_has_fails_the_lowering(tmp_path):
    script = tmp_path / "train_gpt.py"
    script.write_text(driver.SCRIPT.read_text() + FORGOTTEN_DEVICE)
    done = tool("lower", "baseline", "--script", script)
    assert done.returncode == 1
    assert "two different devices cuda:0, cpu" in done.stderr


def test_a_kernel_whose_plain_form_was_edited_is_not_priced(tmp_path):
    script = tmp_path / "train_gpt.py"
    script.write_text(driver.SCRIPT.read_text().replace("    z = up(x)\n", "    z = up(x) + (slope > 1)\n"))
    done = tool("estimate", "--script", script, RECIPE="baseline", NUM_LAYERS="1")
    assert done.returncode == 0 and "the mlp kernel is retired" in done.stderr
    assert "the residual kernel is retired" in done.stderr
    assert "golf::qkv_product" in done.stdout and "golf::mlp_product" not in done.stdout


def test_three_percent_more_bytes_fail_until_the_budget_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(lower, "BUDGET", tmp_path / "budget.json")
    lower.BUDGET.write_text('{"window": 1000}')
    lower.check_budget("window", 1029)
    with pytest.raises(SystemExit, match="--rewrite-budget"):
        lower.check_budget("window", 1030)
    lower.rewrite_budget("window", 1030)
    lower.check_budget("window", 1030)


@triton.jit
def centre(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values - tl.sum(values))


@pytest.mark.parametrize(("values_a_thread", "spills"), [(4, False), (512, True)])
def test_a_spill_shows_in_the_machine_code(values_a_thread, spills):
    source = triton.compiler.ASTSource(centre, {"x": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 32 * values_a_thread})
    kernel = triton.compile(source, machine.TARGET, {"num_warps": 1})
    assert (assemble.read_usage(kernel.asm["cubin"]).stack_bytes > 0) == spills


def test_the_estimate_follows_the_variables_and_waits_for_the_slowest_rank():
    variables = {"NUM_LAYERS": "1", "TRAIN_SEQ_LEN_LONG": "4096", "NUM_GPUS_LONG": "1", "MIX_LAYOUT": "ranks"}
    done = tool("estimate", "--json", RECIPE="baseline", ATTENTION="torch", **variables)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    short, long = figures["phases"]["unlooped"]["ranks"]
    assert (short["ranks"], long["ranks"]) == ([0, 1, 2, 3, 4, 5, 6], [7])
    assert short["step_ms"] < long["step_ms"] == pytest.approx(figures["step_ms"])

    tokens, width = 524288 // 8, 512
    weights = width * (3 * width + 2 * 1024 + 1024)  # Attention, the MLP and the head.
    assert long["passes_by_kind"]["product"]["flops"] == 6 * tokens * weights
    assert 2 * tokens * 1024 < figures["peak_gb"] * 1e9 < 40 * tokens * 1024  # A few times the logits.


def test_an_evaluation_costs_at_least_the_products_that_lora_cannot_avoid():
    one_layer = {"NUM_LAYERS": "1", "NUM_LOOPS": "0", "PARALLEL_START_LAYER": "0", "DENSE_SOURCES": ""}
    done = tool("evaluation-cost", "--orders=2", **one_layer)
    assert done.returncode == 0, done.stderr
    rows = {name: [float(word) for word in words] for name, *words in map(str.split, done.stdout.splitlines()[2:-1])}
    assert list(rows) == ["index", "learning", "mixing", "lora", "all"]
    assert rows.pop("all")[-1] == pytest.approx(sum(figures[-1] for figures in rows.values()), abs=0.3)

    positions = 44e6 / 8 * (600 / 48)  # A target has over 600 tokens of context on average, read again every 48.
    weights = 512 * (3 * 512 + 2 * 2560)
    least = 4 * positions * weights / cost.PRODUCT_RATE  # The frozen weights need no gradient.
    assert least < rows["lora"][1] < rows["lora"][2]


def test_a_kernel_of_dynamic_shape_pays_for_the_shape_of_each_launch(launches):
    kernel = compiler.Kernel("", 1000, dynamic=True)
    for rows in (8, 2):
        kernel.run(empty(rows, 16), empty(rows, 16), 16 * rows)
    assert [launch.bytes for launch in launches] == [1000, 250]


@pytest.mark.parametrize(("name", "value"), [("NUM_LAYERS", "many"), ("ATTENTION", "chunked")])
def test_a_bad_variable_is_one_line(name, value):
    done = tool("estimate", **{name: value})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"error: {name}={value}")
    assert done.stderr.count("\n") == 1


def test_our_own_kernels_pay_for_every_argument_and_result(launches):
    @torch.library.custom_op("golf::checked_sum", mutates_args=())
    def checked_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    checked_sum.register_fake(lambda a, b: a.new_empty(a.shape))
    checked_sum(empty(1000, 64)[:, :16], empty(1000, 16))
    assert [(launch.bytes, launch.flops) for launch in launches] == [(3 * 1000 * 16 * 2, 0)]


def test_packed_sequences_cost_what_they_do_apart(launches):
    options = {"causal": True, "window_size": (-1, -1)}
    bounds = torch.tensor([0, 2048, 8192, 8192], dtype=torch.int32).to("cuda:0")
    flash_attn_interface.flash_attn_varlen_func(*[empty(8192, 8, 64)] * 3, bounds, bounds, 6144, 6144, **options)
    for length in (2048, 6144):
        flash_attn_interface.flash_attn_func(*[empty(1, length, 8, 64)] * 3, **options)
    packed, short, long = (launch.flops for launch in launches)
    assert packed == short + long
    assert short == (16 * 17 / 2 + 16) * 4 * 128 * 128 * 512  # A triangle of tiles, and one more a row.


def test_memory_counts_a_storage_once_and_until_it_is_freed(launches):
    before = DEVICE.memory.live
    view = empty(1000)[:10]
    assert DEVICE.memory.live == before + 2000
    del view
    assert DEVICE.memory.live == before


def test_a_run_is_averaged_by_shares_of_the_clock():
    assert cost.mean_step_time([(0.5, 100), (0.5, 300)]) == pytest.approx(600 / (3 + 1))

"""Each kernel against its plain form, and how a run chooses among them."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import FRONTIER, process_env, random_model, tiny_config

import train_gpt as gpt

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SIZES = [
    {},
    {"MODEL_DIM": 48, "NUM_KV_HEADS": 1, "ROPE_DIMS": 6, "NEGATIVE_SLOPE": 0.3, "SPLIT_Q_GAIN": 1},  # Heads of 12.
    {"MODEL_DIM": 80, "NUM_HEADS": 5, "NUM_KV_HEADS": 5, "ROPE_DIMS": 0, "MLP_ACTIVATION": "silu"},
    {"MODEL_DIM": 192, "NUM_HEADS": 6, "NUM_KV_HEADS": 3, "ROPE_DIMS": 8, "SPLIT_Q_GAIN": 1, "MLP_MULT": 1.5}
    | {"VOCAB_SIZE": 208, "LOGIT_SOFTCAP": 3},
]
SHAPES = [(1, 1), (3, 47), (2, 16), (3, 45)]  # The last size and shape take several tiles each way.
ONE_OF_EACH = FRONTIER | {"NUM_LAYERS": 2, "NUM_LOOPS": 0, "PARALLEL_START_LAYER": 1, "VE_ENABLED": 1, "VE_LAYERS": 1}


def kernel_errors(device):
    errors = {}
    for index, (sizes, shape) in enumerate(zip(SIZES, SHAPES)):
        cfg = tiny_config(**sizes, COMPUTE_DTYPE="float32" if device == CPU else "bfloat16")
        for name in gpt.KERNELS:
            plain, kernel = gpt.both_forms(name)
            arguments = gpt.sample_arguments(name, cfg, device, *shape)
            errors[f"{name} {index}"] = gpt.mismatch(kernel, plain, *arguments)
    return errors


def model_gradient(cfg, device, ops, backend=None):
    model = random_model(cfg).to(device)
    model.ops, tokens = ops, torch.arange(48, device=device).view(2, 24)
    losses = torch.compile(gpt.training_loss, backend=backend, fullgraph=True) if backend else gpt.training_loss
    losses(model, gpt.Batch(tokens, tokens, gpt.document_bounds(tokens, 7)), gpt.Pass())[0].sum().backward()
    return gpt.flat_gradient(list(model.parameters()))


def relative_error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def adapter_gradient(ops):
    cfg, tokens = tiny_config(**ONE_OF_EACH), torch.arange(48).view(2, 24)
    model, generator = random_model(cfg), torch.Generator().manual_seed(0)
    model.ops = ops
    adapted = gpt.with_adapters(model, cfg, documents=2)
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    for weight in weights:
        weight.detach().normal_(0, 0.03, generator=generator)
    gpt.token_losses(adapted, gpt.Batch(tokens, tokens, None), gpt.Pass()).sum().backward()
    return gpt.flat_gradient(weights)


def print_interpreted_errors():
    from triton.runtime import interpreter

    # Triton 3.5's takes int() of an array for a loop's bound, which newer numpy refuses.
    interpreter.range = lambda *ends: range(
        *(end.handle.data.item() if hasattr(end, "handle") else end for end in ends)
    )
    cfg, kernels = tiny_config(**ONE_OF_EACH), gpt.Operations(**gpt.KERNELS)
    errors = kernel_errors(CPU)
    traced = relative_error(model_gradient(cfg, CPU, kernels, "aot_eager"), model_gradient(cfg, CPU, gpt.PLAIN))
    adapted = relative_error(adapter_gradient(kernels), adapter_gradient(gpt.PLAIN))
    gpt.TILES = gpt.TILES[::-1]
    arguments = gpt.sample_arguments("residual", tiny_config(**SIZES[-1]), CPU, 5, 53)
    wide = gpt.mismatch(gpt.fused_residual, gpt.add_mlp, *arguments)
    print(json.dumps(errors | {"traced model": traced, "adapted model": adapted, "wide tiles": wide}))


@pytest.mark.slow
def test_every_kernel_matches_its_plain_form_in_the_interpreter():
    pytest.importorskip("triton")  # It reads TRITON_INTERPRET on import, hence the process.
    env = process_env({"TRITON_INTERPRET": "1"})
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert len(errors) == len(SIZES) * len(gpt.KERNELS) + 3 and max(errors.values()) < 1e-5, errors


def launches_of(name, tile, monkeypatch, recipe="contender"):
    """Each Triton launch of a kernel's two passes at a recipe's real widths, as its function and its arguments."""
    from triton import JITFunction

    found = []

    def note(kernel, *values, grid, warmup, **named):
        found.append((kernel, dict(zip(kernel.arg_names, values)) | named))

    monkeypatch.setattr(JITFunction, "run", note)
    monkeypatch.setattr(gpt, "TILES", [gpt.TILES[tile]])
    cfg = gpt.Config.from_env({"RECIPE": recipe, "COMPUTE_DTYPE": "bfloat16"})
    gpt.results_of(gpt.both_forms(name)[1], gpt.sample_arguments(name, cfg, CPU, 1, 2))
    return found


def type_of(value):
    names = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int64: "i64"}
    if hasattr(value, "block_shape"):
        return f"tensordesc<{names[value.base.dtype]}{list(value.block_shape)}>"
    if isinstance(value, torch.Tensor):
        return f"*{names[value.dtype]}"
    return {int: "i32", float: "fp32"}.get(type(value), "constexpr")


def assemble(kernel, arguments, folder):
    """Compile a launch for sm_90. Returns the compiled kernel and its registers, having checked that nothing spills."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    signature = {name: "constexpr" if name.isupper() else type_of(arguments[name]) for name in kernel.arg_names}
    constants = {name: arguments[name] for name, kind in signature.items() if kind == "constexpr"}
    options = {name: value for name, value in arguments.items() if name not in signature}
    aligned = [i for i, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or name.endswith("_stride")]
    source = triton.compiler.ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    (folder / "k.ptx").write_text(compiled.asm["ptx"])
    ptxas = get_ptxas(*[90][: len(inspect.signature(get_ptxas).parameters)])  # Newer versions choose one by GPU.
    command = [ptxas.path, "-v", "--gpu-name=sm_90a", "k.ptx", "-o", os.devnull]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores, 0 bytes spill loads" in report
    return compiled, int(re.search(r"Used (\d+) registers", report)[1])


@pytest.fixture
def build_folder(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["heads", "xsa"])
def test_the_kernels_over_heads_assemble_for_hopper_with_wide_accesses(name, build_folder, monkeypatch):
    forward, backward = launches_of(name, 0, monkeypatch)
    for kernel, arguments in (forward, backward):
        compiled, _ = assemble(kernel, arguments, build_folder)
        assert "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tile", "recipe", "count"),
    [
        ("qkv_heads", 0, "contender", 1),
        ("xsa_out", 0, "contender", 1),
        ("head_loss", 0, "contender", 1),
        ("mlp", 0, "frontier", 2),
        ("residual", 0, "contender", 4),
        ("residual", 1, "contender", 4),
    ],
)
def test_the_products_assemble_for_hopper_with_its_own_instructions(
    name, tile, recipe, count, build_folder, monkeypatch
):
    products = [launch for launch in launches_of(name, tile, monkeypatch, recipe) if launch[1].get("DEPTH")]
    assert len(products) == count
    for kernel, arguments in products:
        compiled, registers = assemble(kernel, arguments, build_folder)
        assert "wgmma" in compiled.asm["ptx"] and "cp.async.bulk.tensor" in compiled.asm["ptx"]
        programs = 1 if tile else 2  # That must fit a multiprocessor's 228 KB of shared memory and 65,536 registers.
        assert programs * (compiled.metadata.shared + 1024) <= 228 * 1024  # CUDA keeps 1 KB for each.
        assert programs * 32 * arguments["num_warps"] * registers <= 65_536


@pytest.mark.parametrize("name", ["qkv_heads", "xsa_out", "residual", "head_loss"])
def test_both_forms_of_a_joined_operation_trace_whole_as_the_trial_needs(name):
    cfg, graphs = tiny_config(**SIZES[-1]), []
    arguments = gpt.sample_arguments(name, cfg, CPU, 2, 8)

    def note(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        raise NotImplementedError

    for form in gpt.both_forms(name):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):  # To run it would take Triton.
            torch.compile(form, backend=note, fullgraph=True, dynamic=False)(*arguments)
    assert ["_product" in graph for graph in graphs] == [False, True]


@pytest.mark.parametrize(
    ("wide_result", "widths"),
    [
        (lambda: 1.001, [128, 128, 256, 128, 256, 256, 256, 128]),
        (lambda: 1.05, [128, 128, 256, 128, 128, 128]),
        (lambda: torch.nan, [128, 128, 256, 128, 128, 128]),
        (lambda: 1 / 0, [128, 128, 256, 128, 128, 128]),
    ],
    ids=["right", "wrong", "not a number", "fails"],
)
def test_a_long_product_on_hopper_tries_its_tiles_once_and_keeps_the_faster_if_right(wide_result, widths, monkeypatch):
    testing = pytest.importorskip("triton.testing")
    launched = []

    def launch(tile):
        launched.append(tile["BN"])
        return [torch.ones(2), torch.full((2,), wide_result() if tile["BN"] == 256 else 1.0)]

    monkeypatch.setattr(testing, "do_bench", lambda run, **_: run() and -launched[-1])
    monkeypatch.setattr(gpt, "generation", lambda _: 9)
    monkeypatch.setattr(gpt, "FASTEST_TILES", {})
    for tokens in (100, 2**14, 2**15, 100):
        gpt.with_fastest_tile(launch, torch.empty(tokens, 8, dtype=torch.bfloat16), torch.empty(8, 8), "mlp")
    assert launched == widths


@pytest.mark.parametrize("recipe", ["window", "contender"])
def test_the_probe_of_the_residual_sees_a_fault_in_the_norms_gradient(recipe):
    def with_constant_norm(block, x, context):
        normed = x * block.input_scale * gpt.inverse_rms(x).detach()
        return x + block.mlp(normed, context, scale=block.mlp_scale)

    cfg = gpt.Config.from_env({"RECIPE": recipe, "COMPUTE_DTYPE": "float32"})
    arguments = gpt.sample_arguments("residual", cfg, CPU, 3, 67)
    assert gpt.mismatch(with_constant_norm, gpt.add_mlp, *arguments) > 3 * gpt.KERNEL_TOLERANCE


def test_the_probe_of_the_head_allows_a_model_with_an_empty_weight():
    plain, _ = gpt.both_forms("head_loss")
    cfg = gpt.Config.from_env({"RECIPE": "baseline", "NUM_LAYERS": "1", "COMPUTE_DTYPE": "float32"})
    arguments = gpt.sample_arguments("head_loss", cfg, CPU, 2, 8)
    assert arguments[0].skip_weights.numel() == 0 and gpt.mismatch(plain, plain, *arguments) == 0


@pytest.mark.parametrize("name", ["qkv", "mlp", "qkv_heads", "xsa_out", "residual", "head_loss"])
def test_no_kernel_passes_by_a_layer_of_another_class(name):
    class Doubled(gpt.Linear):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    ops = gpt.Operations(qkv=gpt.joint_qkv, mlp=gpt.fused_mlp)
    arguments = gpt.sample_arguments(name, tiny_config(**SIZES[-1]), CPU, 2, 8, 1, ops)
    for module in (x for x in arguments if isinstance(x, torch.nn.Module)):
        for layer in (layer for layer in module.modules() if type(layer) is gpt.Linear):
            layer.__class__ = Doubled
    plain, kernel = gpt.both_forms(name)
    assert gpt.mismatch(kernel, plain, *arguments) == 0


@pytest.mark.parametrize(
    ("variables", "forced"),
    [
        ({}, []),
        ({"KERNELS": "none"}, []),
        ({"KERNELS": "all", "FUSED_MLP": 0}, [name for name in gpt.KERNELS if name not in ("mlp", "residual")]),
        ({"KERNELS": "xsa, qkv"}, ["qkv", "xsa"]),
        ({"KERNELS": "none", "FUSED_MLP": 1}, ["mlp"]),
    ],
)
def test_variables_force_kernels(variables, forced):
    assert gpt.named_kernels(tiny_config(**variables)) == forced


@pytest.fixture
def trial(monkeypatch):
    """Choose as a GPU would, among kernels that are the plain forms under other names, with scripted times."""
    monkeypatch.setattr(
        gpt, "KERNELS", {name: lambda *a, f=plain: f(*a) for name, plain in gpt.PLAIN._asdict().items()}
    )
    sample, timed = gpt.sample_arguments, []
    monkeypatch.setattr(gpt, "sample_arguments", lambda name, cfg, _, *rest: sample(name, cfg, CPU, *rest))

    def seconds(function, *_):
        timed.append(function)
        is_plain = len(timed) % 2
        return 2e-3 if is_plain else 3e-3 if function is gpt.KERNELS["xsa"] else 1e-3

    def choose(**variables):
        timed.clear()
        job = gpt.Job(tiny_config(**{"COMPILE": 1} | variables), gpt.World(GPU), gpt.Log())
        return gpt.choose_kernels(job), len(timed)

    monkeypatch.setattr(gpt, "time_operation", seconds)
    return choose


def test_the_faster_form_wins(trial, capsys):
    winners = [name for name in gpt.KERNELS if name != "xsa"]
    assert trial() == (winners, 2 * len(gpt.KERNELS))
    assert "kernel:xsa plain:2.000ms kernel:3.000ms winner:plain" in capsys.readouterr().out
    assert trial(FUSED_MLP=0)[0] == [name for name in winners if name not in ("mlp", "residual")]
    assert trial(KERNELS="none") == trial(COMPILE=0) == ([], 0)


@pytest.mark.parametrize(
    "activation",
    [
        lambda z, up: z.relu(),
        lambda z, up: F.leaky_relu(z, 0.48),
        lambda z, up: F.leaky_relu(z, 0.5).clamp(max=7),
        lambda z, up: F.leaky_relu(z, 0.5) * (1 + (torch.arange(z.size(1)) > 40))[:, None],
        lambda z, up: F.leaky_relu(z if up.qat is None else z.sign(), 0.5),
    ],
    ids=["another", "a near slope", "large values", "late positions", "under qat"],
)
def test_a_kernel_that_is_not_its_plain_form_is_passed_over(trial, capsys, activation):
    assert "mlp" in trial()[0]
    gpt.KERNELS["mlp"] = lambda x, up, down, _, slope, scale: down(activation(up(x), up).square(), scale)
    assert "mlp" not in trial()[0]
    assert re.search(r"WARNING: passing over the mlp kernel.*% off the plain form", capsys.readouterr().out)
    with pytest.raises(gpt.UserError, match=r"mlp kernel does not work here.*FUSED_MLP"):
        trial(FUSED_MLP=1)


def test_a_kernel_that_fails_to_compile_is_passed_over(trial, monkeypatch, capsys):
    monkeypatch.setattr(gpt, "time_operation", lambda *_: 1 / 0)
    assert trial()[0] == [] and "qkv kernel, which costs speed: ZeroDivisionError" in capsys.readouterr().out


def test_all_ranks_take_the_form_that_is_faster_on_their_average(trial, monkeypatch):
    other_rank = [1.0, 9.0]
    monkeypatch.setattr(gpt.World, "gather_numbers", lambda _, *times: gpt.np.array([times, other_rank]))
    assert trial()[0] == []


def test_curvature_sees_every_linear_although_the_model_has_kernels():
    model, tokens = random_model(tiny_config()), torch.arange(48).view(2, 24)
    model.ops = ops = gpt.Operations(**gpt.KERNELS)
    curvature = gpt.measure_curvature(model, [gpt.Batch(tokens, tokens, None)], "int6")
    assert len(curvature) == 18 and all(sides[0].any() for sides in curvature.values()) and model.ops is ops


@pytest.mark.gpu
def test_the_real_kernels_match_their_plain_forms():
    errors = kernel_errors(GPU)
    assert max(errors.values()) < gpt.KERNEL_TOLERANCE, errors


@pytest.mark.gpu
def test_compiled_kernels_leave_a_bfloat16_gradient_as_close_to_float32_as_plain_code_does():
    torch.compiler.reset()
    cfg = tiny_config(**ONE_OF_EACH, MODEL_DIM=256)
    narrow, wanted = dataclasses.replace(cfg, compute_dtype="bfloat16"), model_gradient(cfg, GPU, gpt.PLAIN)
    plain = relative_error(model_gradient(narrow, GPU, gpt.PLAIN), wanted)
    fused = relative_error(model_gradient(narrow, GPU, gpt.Operations(**gpt.KERNELS), "inductor"), wanted)
    assert fused < 1.1 * plain


if __name__ == "__main__":
    print_interpreted_errors()

"""Before the clock, the compiled model with its kernels must be the plain one. Faults are planted in each part."""

import functools
import importlib.util
import sys

import pytest
import torch
from forks import QUICK, Fork, after, before
from support import CONTENDER, SCRIPT, local_job, tiny_config, train

import train_gpt as gpt
from golf.script.minify import minify

ONE_LAYER = {"NUM_LAYERS": 1, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "NUM_GPUS_LONG": 0, "ITERATIONS": 4} | QUICK


def with_gradient(x, factor):
    return x.detach() + factor * (x - x.detach())


@pytest.fixture
def stand_ins(monkeypatch):
    """Kernels that need no Triton: the plain forms under other names."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels = {name: lambda *arguments, form=form: form(*arguments) for name, form in gpt.PLAIN._asdict().items()}
    monkeypatch.setattr(gpt, "KERNELS", kernels)
    return kernels


def test_a_sound_form_is_kept_and_its_graphs_serve_the_training(traced, dataset, tmp_path, monkeypatch):
    warm_up, added = gpt.warm_up, []

    def counted(trainer):
        graphs = gpt.graphs_compiled()
        trainer.backward(gpt.random_batches(trainer, plan := gpt.plan_step(trainer.job.cfg, 0, 0)), plan)
        trainer.model.zero_grad()
        added.append(gpt.graphs_compiled() - graphs)
        return warm_up(trainer)

    monkeypatch.setattr(gpt, "warm_up", counted)
    result = train(dataset, tmp_path, **ONE_LAYER, COMPILE=1, KERNELS="qkv")
    assert result["probes"]["tuned_form"] and added == [0]
    assert (result["config"]["compile"], result["config"]["kernels"]) == (True, "qkv")


@pytest.mark.parametrize("factor", [0, 0.9, float("nan")])
def test_a_compiler_that_spoils_one_gradient_is_dropped(traced, dataset, tmp_path, monkeypatch, capsys, factor):
    cast = gpt.Linear.cast

    def miscompiled(layer, dtype, scale=None):
        wrong = torch.compiler.is_compiling() and scale is not None
        spoiled = Spoiled.apply(scale, factor) if wrong else scale
        return cast(layer, dtype, spoiled)

    plain = train(dataset, tmp_path / "plain", **ONE_LAYER)
    monkeypatch.setattr(gpt.Linear, "cast", miscompiled)
    result = train(dataset, tmp_path, **ONE_LAYER, COMPILE=1)
    assert result["probes"]["tuned_form"] is False and result["config"]["compile"] is False
    assert "blocks.0.attn_scale" in result["warnings"][0] and "without torch.compile, so" in result["warnings"][0]
    assert "tuned_form:failed" in capsys.readouterr().out and result["val_bpb"] == plain["val_bpb"]


class Spoiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad, None


def test_only_the_kernel_that_fails_on_a_whole_microbatch_is_dropped(stand_ins, dataset, tmp_path):
    stand_ins["xsa"] = lambda y, v, gate: gpt.remove_own_value(y, with_gradient(v, len(y) < 8), gate)
    result = train(dataset, tmp_path, **ONE_LAYER, KERNELS="qkv,xsa,mlp")
    assert result["config"]["kernels"] == "qkv,mlp" and "without the xsa kernel" in result["warnings"][0]


@pytest.mark.slow
def test_a_kernel_that_fails_only_once_compiled_leaves_the_compiler_on(stand_ins, traced, dataset, tmp_path):
    def xsa(y, v, gate):
        return gpt.remove_own_value(y, v.detach() + 0 * v if torch.compiler.is_compiling() else v, gate)

    stand_ins["xsa"] = xsa
    config = train(dataset, tmp_path, **ONE_LAYER, KERNELS="qkv,xsa", COMPILE=1)["config"]
    assert (config["compile"], config["kernels"]) == (True, "qkv")


def wrong_with(kernel, monkeypatch, **settings):
    monkeypatch.setitem(gpt.KERNELS, "mlp", kernel)
    cfg = tiny_config(**settings, KERNELS="qkv,mlp")
    return gpt.wrong_gradients(local_job(cfg), gpt.initial_weights(cfg), 1)


def in_float32(x, *rest):
    """Right, with other roundings than the plain form's."""
    return gpt.feed_forward(x.float(), *rest).to(x.dtype)


@pytest.mark.parametrize("settings", [{}, CONTENDER, CONTENDER | {"SEED": 1, "NUM_LAYERS": 6}])
def test_rounding_in_bfloat16_raises_no_alarm(monkeypatch, settings):
    assert wrong_with(in_float32, monkeypatch, **settings, COMPUTE_DTYPE="bfloat16") == []


def test_a_gradient_that_is_a_fifth_off_shows_through_bfloat16(monkeypatch):
    def kernel(x, *rest):
        return in_float32(x, *rest[:-1], with_gradient(rest[-1], 0.8))

    assert wrong_with(kernel, monkeypatch, COMPUTE_DTYPE="bfloat16") == [f"blocks.{i}.mlp_scale" for i in range(3)]


def test_dropout_raises_no_alarm(monkeypatch):
    forward = gpt.MLP.forward
    monkeypatch.setattr(gpt.MLP, "forward", lambda *args, **kwargs: torch.dropout(forward(*args, **kwargs), 0.3, True))
    torch.manual_seed(0)
    assert wrong_with(gpt.feed_forward, monkeypatch) == []


def test_a_fault_that_only_late_qat_shows_is_found(monkeypatch):
    def kernel(x, up, *rest):
        return gpt.feed_forward(with_gradient(x, 1 - up.qat[0]), up, *rest)

    assert wrong_with(kernel, monkeypatch)


def digests(module):
    return {name: module.plain_digest(name) for name in module.KERNELS}


def test_the_kernels_are_written_for_todays_plain_forms_packed_or_not(tmp_path):
    exposed = SCRIPT.read_text().replace('__all__ = ["', '__all__ = ["KERNELS", "plain_digest", "')
    (tmp_path / "small.py").write_text(minify(exposed))
    spec = importlib.util.spec_from_file_location("small", tmp_path / "small.py")
    small = sys.modules["small"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(small)
    assert digests(gpt) == digests(small) == gpt.WRITTEN_FOR


JOINED = ["qkv_heads", "xsa_out", "residual", "head_loss"]
UP = "    z = up(x)\n"
LATE_ACTIVATION = [
    after(UP, "if activation == 'other':", "    return down(z * torch.where(z > 0, 1.4 * z, 0.5 * z + 0.4), scale)"),
    after("        self.mlp = MLP(cfg)\n", "self.mlp.activation = 'other' if layer else cfg.mlp_activation"),
]


@pytest.mark.parametrize(
    ("edits", "retired"),
    [
        ([after(UP, "z = z + getattr(up, 'switch', 0) * z.tanh()")], ["mlp", "residual"]),
        ([("F.leaky_relu(z, slope)", "F.leaky_relu(z, 1.001 * slope)")], ["mlp", "residual"]),
        ([("(b * cos - a * sin)", "(a * cos - b * sin)")], ["heads", "qkv_heads"]),
        ([("NORM_EPS = 1e-7", "NORM_EPS = 1e-6")], ["heads", "xsa", *JOINED]),
        (
            [("inverse_rms(x)\n        out =", "inverse_rms(x).clamp(max=99)\n        out =")],
            ["heads", "qkv_heads", "residual", "head_loss"],
        ),
        (
            [before("        return F.linear(x, self.cast(x.dtype, scale))\n", "x = x.clamp(-99, 99)")],
            ["qkv", "mlp", *JOINED],
        ),
        (
            [("mlp: Callable[..., Tensor] = feed_forward", "mlp: Any = functools.partial(feed_forward)")],
            ["mlp", "residual"],
        ),
        ([("return context.ops.mlp(x, self.up,", "return 2 * context.ops.mlp(x, self.up,")], ["residual"]),
        (
            [("Output(model.logits(hidden), hidden, losses)", "Output(2 * model.logits(hidden), hidden, losses)")],
            ["head_loss"],
        ),
        ([("return self.head(norm(hidden))", "return self.head(hidden)")], ["head_loss"]),
        (
            [
                (UP, '    """Words."""\n    z = up(x)  # More.\n'),
                ("(grouped - share * own)", "((grouped) - share*own)"),
            ],
            [],
        ),
    ],
    ids=[
        "a switch",
        "a tiny change",
        "a helper",
        "a constant",
        "a class",
        "Linear",
        "another function",
        "the MLP",
        "the forward pass",
        "the logits",
        "comments",
    ],
)
def test_an_edit_retires_the_kernels_that_lack_it(tmp_path, edits, retired):
    found = digests(Fork(tmp_path, None, edits).gpt)
    assert [name for name in found if found[name] != gpt.WRITTEN_FOR[name]] == retired


def test_an_edit_that_only_later_layers_meet_trains_although_its_kernel_was_asked_for(dataset, tmp_path, capsys):
    edited = Fork(tmp_path, dataset, LATE_ACTIVATION)
    run = functools.partial(edited.train, ITERATIONS=4)
    asked = run(KERNELS="mlp")
    assert "WARNING: the mlp kernel is retired" in capsys.readouterr().out and asked["config"]["kernels"] == "none"
    assert (
        asked["val_bpb"] == run(RUN_ID="plain")["val_bpb"] != train(dataset, tmp_path, **QUICK, ITERATIONS=4)["val_bpb"]
    )

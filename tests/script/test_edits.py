"""Edits that a competitor makes, each to a copy of the script. They work, or the run says why not before its clock."""

import json
import re

import numpy as np
import pytest
import torch
from forks import QUICK, Fork, after, before
from support import CONTENDER, FRONTIER, ROOT, SCRIPT, read_result, tiny_env, train

import train_gpt as gpt

# Places in the script, as (text there, what to put with {} for that text).
BLOCK_INIT = "        self.mlp = MLP(cfg)\n"
BLOCK_MIX = "        attended = self.attn("
GPT_INIT = "        self.embed = Input(cfg)\n"
HEAD = "self.head(norm(hidden))"
VALUES = "        y = self.attend(q, k, v,"
KNOBS = "    # Optimiser\n"


@pytest.fixture
def fork(tmp_path, dataset):
    return lambda *edits: Fork(tmp_path, dataset, edits)


def idea(title):
    """The edits under a heading of the manual."""
    section = (ROOT / "docs/editing.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    diffs = [block.splitlines(keepends=True) for block in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)]
    edits = [tuple("".join(line[1:] for line in diff if line[0] != sign) for sign in "+-") for diff in diffs]
    source = SCRIPT.read_text()
    places = {re.findall(r"^(?:class|def) (\w+)", source[: source.index(old)], re.MULTILINE)[-1] for old, _ in edits}
    assert 1 <= len(places) <= 3
    return edits


def assert_sound(result):
    assert all(result["probes"].values()) and len(result["probes"]) >= 7
    assert result["val_loss"] < 5 and abs(result["artifact_plain_bpb"] - result["float_plain_bpb"]) < 0.02


@pytest.mark.parametrize(
    "settings", [{}, FRONTIER | {"TTT_ENABLED": 1, "VAL_MAX_TOKENS": 1500}], ids=["window", "frontier"]
)
def test_the_manuals_gated_mlp_trains_every_matrix(fork, settings):
    edited = fork(*idea("A gated MLP"))
    assert_sound(edited.train(**settings))
    assert all(edited.weights()[f"blocks.1.mlp.{name}.weight"].std() > 0.01 for name in ("gate", "up", "down"))


def test_the_manuals_table_moves_at_its_own_rate(fork):
    edited, moved = fork(*idea("A table with its own rate")), {}
    for rate in (0.001, 0.1):
        result = edited.train(TOKEN_BIAS_LR=rate, RUN_ID=f"at{rate}")
        assert_sound(result)
        start = edited.gpt.initial_weights(edited.gpt.Config.from_env({}, result["config"] | {"seed": 1337}))
        change = edited.weights("weights.pt", f"at{rate}")["token_bias.table.weight"] - start["token_bias.table.weight"]
        moved[rate] = change.abs().max()
    assert 0.001 < moved[0.001] < 12 * 0.001 and 0.1 < moved[0.1] < 12 * 0.1  # Adam moves by about its rate a step.


def test_the_manuals_length_schedule_sets_each_batch_and_needs_no_late_graph(fork, traced, monkeypatch):
    edited, lengths = fork(*idea("A length schedule")), []
    backward = edited.gpt.Trainer.backward

    def watched(trainer, batches, plan):
        lengths.append(tuple(batches[0].inputs.shape))
        return backward(trainer, batches, plan)

    monkeypatch.setattr(edited.gpt.Trainer, "backward", watched)
    small = {"NUM_LAYERS": 1, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "NUM_GPUS_LONG": 0}
    result = edited.train(SHORT_UNTIL=0.5, COMPILE=1, **small)
    assert lengths[-12:] == [(16, 16)] * 6 + [(16, 32)] * 6 and result["recompiles"] == 0
    assert result["tokens_seen"] == 6 * 256 + 6 * 512


def pause_and_resume(edited, monkeypatch, **settings):
    """The result of a run that was paused after its fifth step."""
    step = edited.gpt.Loop.step

    def pausing(loop, plan):
        step(loop, plan)
        loop.monitor.interrupts.requested = loop.trainer.step == 5

    with monkeypatch.context() as patch:
        patch.setattr(edited.gpt.Loop, "step", pausing)
        assert edited.status(**settings, RUN_ID="paused", RESUME=1) == 75
    return edited.train(**settings, RUN_ID="paused", RESUME=1)


def test_a_batch_schedule_skips_no_text_and_resumes_exactly(fork, monkeypatch):
    edited, texts = fork(*idea("A length schedule")), []
    batches, settings = edited.gpt.Trainer.batches, {"SHORT_UNTIL": 0.5, "TRAIN_BATCH_TOKENS": 1024}
    monkeypatch.setattr(edited.gpt.Trainer, "batches", lambda t, x, plan: texts.append(x) or batches(t, x, plan))
    whole = edited.train(**settings)
    cfg = edited.gpt.Config.from_env(edited.env(**settings))
    loader = edited.gpt.Loader(cfg, edited.gpt.Dataset(cfg, edited.gpt.Log()))
    assert np.array_equal(np.concatenate(texts), loader.take((0, 0), (6 * 512 + 6 * 1024) // 64)[0])
    resumed = pause_and_resume(edited, monkeypatch, **settings)
    assert (resumed["val_bpb"], resumed["tokens_seen"]) == (whole["val_bpb"], whole["tokens_seen"])


def test_a_batch_that_cannot_be_shared_out_is_refused(fork, capsys):
    assert fork(("batch_tokens=cfg.train_batch_tokens,", "batch_tokens=100 if progress > 0.9 else 512,")).status() == 2
    output = capsys.readouterr()
    assert "batch of 100 tokens must be a multiple of 512" in output.err and "train_loss" not in output.out


def test_the_manuals_extra_loss_trains_and_is_logged_but_is_not_scored(fork, dataset, tmp_path, capsys):
    edited = fork(*idea("An extra loss"))
    result = edited.train()
    loss, z, nats = map(float, re.search(r"train_loss:(\S+) .* z:(\S+) nats:(\S+)", capsys.readouterr().out).groups())
    assert loss == pytest.approx(nats + 1e-3 * z, abs=1e-3) and z > 30
    assert result["val_bpb"] == train(dataset, tmp_path, **QUICK, START_FROM=edited.out / "run/model.bin")["val_bpb"]
    assert result["val_bpb"] != train(dataset, tmp_path, **QUICK, RUN_ID="stock")["val_bpb"]


@pytest.mark.parametrize("title", ["A token mixer that respects documents", "A mixture of experts", "An output layer"])
@pytest.mark.slow
def test_the_manuals_layers_work_through_lora_and_the_mixer(fork, title):
    result = fork(*idea(title)).train(
        **CONTENDER | {"LOGIT_SOFTCAP": 0, "MIXER_LEARN_AT": 100, "TTT_CHUNK_SIZE": 64, "VAL_MAX_TOKENS": 2500}
    )
    assert_sound(result)
    assert result["probes"]["documents"]


@pytest.mark.parametrize("recompute", [0, 1])
def test_a_blocks_loss_reaches_the_gradient_of_a_compiled_model(fork, traced, recompute):
    edited = fork(*idea("A mixture of experts")).gpt
    cfg = edited.Config.from_env(tiny_env(VOCAB_SIZE=9, NUM_LAYERS=2, VE_ENABLED=0, RECOMPUTE=recompute))
    model = edited.GPT(cfg)
    edited.set_weights(edited.weights_of(model), edited.initial_weights(cfg))
    losses, figures = edited.compiled(edited.training_loss, True)(model, edited.probe_batch(model), edited.Pass())
    losses.mean().backward()
    # Fresh experts add nothing, so only that loss can move a router. An even split gives 0.01 a block.
    assert 0.02 <= figures["balance"] < 0.03 and all(block.mlp.router.weight.grad.any() for block in model.blocks)


def test_the_manuals_optimiser_gives_the_published_directions(fork, monkeypatch):
    edited, norms = fork(*idea("An optimiser")).gpt, []
    monkeypatch.setattr(edited, "orthogonalise", lambda x, cfg: norms.append(x.norm().item()) or x)
    cfg = edited.Config.from_env(tiny_env())
    job = edited.Job(cfg, edited.World(torch.device("cpu")), edited.Log())
    updater = edited.TwoMomenta({"w": edited.Declared(torch.zeros(4, 3), "matrix", None, False, False)}, job)
    i, j = torch.arange(1.0, 5).double()[:, None], torch.arange(1.0, 4).double()
    for t in range(1, 101):
        updater.part[0] = (t * i * j + i**2 + 3 * j + t**2).sin() / (i * j).sqrt()
        updater.update(torch.ones(()), edited.plan_step(cfg, 6, 0))
    assert [norms[t - 1] for t in (1, 10, 100)] == pytest.approx([0.13571, 0.19346, 0.21584], abs=1e-5)


@pytest.mark.parametrize(
    "edits",
    [idea("An optimiser"), idea("A mixture of experts"), [before(BLOCK_MIX, "u = F.dropout(u, 0.3, self.training)")]],
    ids=["an optimiser's state", "stacks", "dropout"],
)
def test_a_paused_fork_ends_with_the_same_bytes(fork, monkeypatch, edits):
    edited = fork(*edits)
    assert_sound(edited.train())
    pause_and_resume(edited, monkeypatch)
    assert (edited.out / "paused/model.bin").read_bytes() == (edited.out / "run/model.bin").read_bytes()


def test_the_manuals_scheduled_value_is_saved_as_it_ended_and_needs_no_late_graph(fork, traced):
    edited = fork(*idea("A value that changes mid-run"))
    result = edited.train(COMPILE=1, NUM_LAYERS=2, VE_ENABLED=0, NUM_GPUS_LONG=0, ITERATIONS=6, WINDOW_ATTN_SIZE=0)
    assert all(result["probes"].values()) and result["recompiles"] == 0 and edited.weights()["skip_gain.value"] == 0.5


def test_a_length_that_does_not_divide_the_longest_is_refused(fork, capsys):
    assert fork(("seq_len=cfg.train_seq_len,", "seq_len=24 if progress > 0.9 else 32,")).status() == 2
    output = capsys.readouterr()
    assert "length 24 must divide TRAIN_SEQ_LEN=32" in output.err and "train_loss" not in output.out


def test_weights_that_can_never_learn_are_named(fork, capsys):
    dead = [(old, new.replace("cfg._mlp_dim)\n", 'cfg._mlp_dim, init="zero")\n')) for old, new in idea("A gated MLP")]
    assert fork(*dead).train()["probes"]["gradients"] is False
    assert re.search(r"no gradient reaches .*blocks.0.mlp.up.weight, blocks.0.mlp.gate.weight", capsys.readouterr().out)


def test_dropout_trains_under_the_seed_and_is_off_for_scoring(fork, dataset, tmp_path):
    edited = fork(before(BLOCK_MIX, "u = F.dropout(u, 0.3, self.training)"))
    first, second = edited.train(), edited.train(RUN_ID="second")
    again = edited.train(RUN_ID="again", START_FROM=edited.out / "run/model.bin", SEED=5)
    assert first["val_bpb"] == second["val_bpb"] == again["val_bpb"]
    assert first["val_bpb"] > train(dataset, tmp_path, **QUICK)["val_bpb"] + 0.01
    assert not edited.gpt.load_model(edited.out / "run/model.bin")[0].training


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([before(BLOCK_MIX, "u = F.dropout(u, 0.3)")], "scoring the same text twice"),
        (
            [
                after(GPT_INIT, "self.extra = declare(nn.RMSNorm(32), training_only=True)"),
                (HEAD, "self.head(self.extra(hidden))"),
            ],
            "training_only must be under",
        ),
        ([after(GPT_INIT, "self.extra = nn.BatchNorm1d(32)")], "buffer extra.running_mean would not be saved"),
        ([after(GPT_INIT, "self.register_buffer('hashes', torch.rand(9), persistent=False)")], "buffer hashes"),
        ([after(GPT_INIT, "self.extra = Linear(4, 4, role='mine')")], "Add a row for it to `roles`"),
        ([after(GPT_INIT, "self.extra = Linear(4, 4, init='ones')")], "init='ones'"),
    ],
    ids=["noise", "training-only weight", "running mean", "random buffer", "unknown role", "unknown start"],
)
def test_what_would_not_survive_the_export_stops_the_run_before_the_clock(fork, capsys, edits, message):
    assert fork(*edits).status() == 2
    output = capsys.readouterr()
    assert message in output.err and len(output.err.splitlines()) == 1 and "train_loss" not in output.out


STOCK = [
    after(
        GPT_INIT,
        "self.positions = nn.Embedding(64, cfg.model_dim)",
        "self.extra = Table(cfg.vocab_size, 8, cfg.model_dim, 0.1)",
        "self.final_norm = nn.RMSNorm(cfg.model_dim)",
        "self.temperature = nn.Parameter(torch.tensor(1.0))",
        "self.ahead = declare(nn.Linear(cfg.model_dim, cfg.vocab_size), training_only=True)",
    ),
    before(
        "        values = None if self.value_embed",
        "x = x + 0.1 * self.positions(torch.arange(tokens.size(1))) + self.extra(tokens, self.dtype)",
    ),
    (HEAD, "self.temperature * self.head(self.final_norm(hidden))"),
    after(
        BLOCK_INIT,
        "self.norm = nn.RMSNorm(cfg.model_dim)",
        "self.convolution = nn.Conv1d(cfg.model_dim, cfg.model_dim, 3, groups=cfg.model_dim)",
        "self.linear = nn.Linear(cfg.model_dim, cfg.model_dim)",
    ),
    before(BLOCK_MIX, "u = u + 0.1 * self.linear(self.convolution(F.pad(self.norm(u).mT, (2, 0))).mT)"),
    before(
        "    return sum(output.losses.values(), nats)",
        "nats = nats + 0.1 * cross_entropy(model.ahead(output.hidden), batch.targets.roll(-1, 1), 0)",
    ),
]


@pytest.mark.parametrize("export", ["int6", "trellis"])
def test_stock_modules_of_any_rank_train_and_are_exported(fork, export):
    edited = fork(*STOCK)
    result = edited.train(EXPORT=export)
    assert_sound(result)
    exported = edited.weights()
    assert exported["blocks.0.convolution.weight"].shape == (32, 1, 3) and exported["temperature"] != 1
    assert not [name for name in exported if "ahead" in name]
    assert result["model_params"] == sum(weight.numel() for weight in exported.values())


def test_stock_modules_follow_the_seed(fork):
    edited = fork(*STOCK).gpt
    one, again, other = (
        edited.initial_weights(edited.Config.from_env(tiny_env(VOCAB_SIZE=9, SEED=s))) for s in (1, 1, 2)
    )
    torch.testing.assert_close(one, again, atol=0, rtol=0)
    for name in ("positions.weight", "extra.table.weight", "blocks.0.convolution.weight", "blocks.0.linear.bias"):
        assert not torch.equal(one[name], other[name])


@pytest.mark.parametrize(
    ("edit", "settings", "mode"),
    [
        (before(VALUES, "v = v.roll(-1, 1)"), {}, "plain"),
        ((HEAD, "self.head(norm(hidden + 0.1 * hidden.roll(-1, 1)))"), {}, "plain"),
        ((HEAD, "self.head(norm(hidden - hidden.mean(1, keepdim=True)))"), FRONTIER, "plain"),
        (before(BLOCK_MIX, "u = u + F.avg_pool1d(u.mT, 4).mT.repeat_interleave(4, 1)"), {}, "plain"),
        (before(VALUES, "v = v.roll(-1, 1) if context.how.lookback else v"), {"EVAL_MODE": "stream"}, "stream"),
        (before(VALUES, "v = v.roll(-1, 1) if context.how.last else v"), FRONTIER | {"TTT_ENABLED": 1}, "lora"),
    ],
    ids=["values", "one position at the head", "a mean", "blocks of four", "only in a stream", "only with adapters"],
)
def test_a_model_that_sees_the_future_is_stopped_before_the_clock(fork, capsys, edit, settings, mode):
    edited = fork(edit)
    assert edited.status(**settings) == 2
    output = capsys.readouterr()
    assert f"not causal: in the {mode} evaluation" in output.err and "train_loss" not in output.out
    assert not (edited.out / "run/result.json").exists()


def test_a_shift_in_the_right_direction_passes(fork):
    assert_sound(fork(before(VALUES, "v = previous(v.flatten(2), context.document_start).view_as(v)")).train())


NEW_KNOB = [
    after(KNOBS, "sharpen: float = model_knob(1.0)  # Multiplies the logits."),
    ('"iterations": 9000,', '"iterations": 9000, "sharpen": 2.0,'),
    (HEAD, f"self.cfg.sharpen * {HEAD}"),
]


def test_a_knob_that_an_older_file_lacks_is_off_whatever_the_recipe_says(fork, dataset, tmp_path, capsys):
    old, edited = train(dataset, tmp_path, **QUICK), fork(*NEW_KNOB)
    assert edited.gpt.Config().sharpen == 2
    assert edited.train(START_FROM=tmp_path / "run/model.bin")["val_bpb"] == old["val_bpb"]
    assert f"was written by {tmp_path}/run/train_gpt.py" in capsys.readouterr().out
    paused = {"OUT_DIR": tmp_path, "RUN_ID": "paused", "RESUME": 1}
    assert gpt.main(tiny_env(DATA_PATH=dataset, EXIT_AFTER_SECONDS=1e-9, **QUICK | paused)) == 0
    assert edited.status(**paused) == 2 and "was started with SHARPEN=1.0" in capsys.readouterr().err
    assert edited.status(**paused, SHARPEN=1) == 0 and read_result(tmp_path / "paused")["val_bpb"] == old["val_bpb"]


@pytest.mark.parametrize(("edits", "cause"), [(NEW_KNOB, "lacks its knobs SHARPEN"), (STOCK, "holds other tensors")])
def test_a_forks_model_is_not_called_damaged_and_its_script_is_named(fork, edits, cause):
    edited = fork(*edits)
    edited.train(ITERATIONS=1)
    with pytest.raises(gpt.UserError, match=f"{cause}.*Use the script that wrote it, {edited.out}/run/train_gpt.py"):
        gpt.load_model(edited.out / "run/model.bin")


def test_knobs_may_be_lists_of_floats_negative_or_floats_with_a_whole_base(fork):
    edited = fork(
        after(
            KNOBS,
            "shares: tuple[float, ...] = model_knob((0.5, 0.25))",
            "shift: float = maths_knob(0.0)",
            "offset: int = maths_knob(-1)",
            "gain: float = maths_knob(1)",
        )
    )
    config = edited.train(SHARES="0.1,1e-2", SHIFT=-0.5, GAIN=1.5, ITERATIONS=1)["config"]
    assert (
        json.dumps([config[name] for name in ("shares", "shift", "offset", "gain")]) == "[[0.1, 0.01], -0.5, -1, 1.5]"
    )
    assert edited.gpt.load_model(edited.out / "run/model.bin")[0].cfg.shares == (0.1, 0.01)

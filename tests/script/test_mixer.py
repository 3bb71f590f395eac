"""The mixer's counts against plain loops, its cost, its clock, and its place in a run."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
from mixer_support import MARKER, MODES, SETTINGS, scorecard, text
from pass_clock import PassClock
from support import FRONTIER, local_job, random_model, tiny_config, tiny_env, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_gpt as gpt
from golf.runs.logs import parse_log


def new_mixer(tokens, bos_id=MARKER, **settings):
    return gpt.Mixer(local_job(tiny_config(**SETTINGS | settings)), tokens[:-1], gpt.document_edges(tokens, bos_id))


def interleaved_tiles(edges, rng):
    """Pieces of several documents side by side, as LoRA gives them."""
    queues = [list(range(first, end)) for first, end in itertools.pairwise(edges)]
    while any(queues):
        tile = []
        for queue in queues:
            size = rng.integers(7)
            tile += queue[:size]
            del queue[:size]
        if tile:
            yield np.array(tile)


def naive_evidence(tokens, log_p, t, token):
    """The features of one candidate, from the definitions in docs/mixer.md."""
    start = max(s for s in range(t + 1) if s == 0 or tokens[s] == MARKER)
    ratios, surprises, matched = [], [], []
    for decay in gpt.DECAYS:
        weights = {s: math.exp(-decay * (t - s)) for s in range(start, t)}
        expected = sum(weight * math.exp(log_p[s][token]) for s, weight in weights.items())
        came = {s: weight for s, weight in weights.items() if tokens[s + 1] == token}
        ratios.append(math.log((sum(came.values()) + 0.5) / (expected + 0.5)))
        surprises.append(-0.25 * sum(w * log_p[s][token] for s, w in came.items()) / (sum(came.values()) + 0.01))
    padded = [0] * (gpt.HISTORY - 1) + list(tokens)
    history = [padded[s : s + gpt.HISTORY] for s in range(t + 1)]
    lookups = [(n, range(start, t)) for n in gpt.DOCUMENT_ORDERS] + [(n, range(start)) for n in gpt.STORE_ORDERS]
    for order, positions in lookups:
        latest = [s for s in positions if history[s][-order:] == history[t][-order:]][-gpt.MATCHES :]
        likeness = [sum(a == b for a, b in zip(history[s], history[t])) for s in latest if tokens[s + 1] == token]
        matched += [math.log1p(len(likeness)), math.log1p(0.1 * sum(m * m for m in likeness))]
    return [0.25 * log_p[t][token] + 1.5, 2 * math.exp(log_p[t][token]), *ratios, *surprises, *matched]


def test_the_evidence_is_that_of_plain_loops_however_documents_are_interleaved():
    rng = np.random.default_rng(0)
    tokens = rng.choice([2, 3, 4], 120, p=[0.7, 0.2, 0.1])
    tokens[[9, 10, 70, 95]] = MARKER
    log_p = torch.from_numpy(rng.normal(size=(119, 6))).float().log_softmax(1)
    mixer = new_mixer(tokens)
    for positions in interleaved_tiles(mixer.edges, rng):
        candidates, evidence = mixer.observe(log_p[positions], positions)
        wanted = [
            [naive_evidence(tokens.tolist(), log_p.tolist(), t, token) for token in row]
            for t, row in zip(positions, candidates.tolist())
        ]
        torch.testing.assert_close(evidence.features, torch.tensor(wanted), atol=1e-4, rtol=0)
    assert not mixer.tallies.carried  # Memory goes with the open documents.


def mixed_losses(tokens, bos_id=MARKER, **settings):
    """Under a uniform model of 64 tokens."""
    mixer = new_mixer(tokens, bos_id, VOCAB_SIZE=64, MIXER_CANDIDATES=8, **settings)
    uniform = torch.full((1, 64), -math.log(64))
    losses = []
    for stage in gpt.plan_stages(mixer.cfg, mixer.edges):
        for positions, log_q in gpt.corrected_tiles([mixer], uniform, np.zeros(len(stage), int), np.array(stage)):
            losses.append(-log_q[range(len(positions)), tokens[positions + 1]])
        if stage in mixer.steps:
            list(mixer.learn(stage, tokens[1:][stage]))
    return torch.cat(losses)


def phrases(documents, length):
    return np.random.default_rng(0).integers(2, 64, (documents, length))


def test_it_learns_that_documents_repeat_themselves():
    tokens = np.concatenate([[MARKER, *phrase, *phrase] for phrase in phrases(60, 20)])
    losses = mixed_losses(tokens, MIXER_STORE=0, MIXER_LEARN_AT="500,2000")
    assert losses[:500].tolist() == pytest.approx([math.log(64)] * 500)
    assert losses[-15:].mean() < 1 and losses[-40:-20].mean() > math.log(64) - 0.1


def test_only_the_store_sees_that_documents_repeat_each_other():
    tokens = np.concatenate([[MARKER, *phrase] for phrase in phrases(30, 40) for _ in range(2)])
    last = [mixed_losses(tokens, MIXER_STORE=store, MIXER_LEARN_AT="500,2000")[-30:].mean() for store in (0, 1)]
    assert last[1] < 1 and last[0] > math.log(64) - 0.2


@pytest.mark.parametrize(("recent", "oldest"), [(0, 0), (1, 70), (2, 25), (9, 0)])
def test_it_learns_from_the_recent_stages_and_no_others(recent, oldest):
    """The stages end at 25, 70 and 118. A lesson's number stands in for its evidence."""
    tokens = text()
    mixer = new_mixer(tokens, MIXER_LEARN_AT="20,60,110", MIXER_RECENT_STAGES=recent)
    mixer.lessons[1][:, 0] = torch.from_numpy(mixer.kept)
    seen = []
    mixer.network.register_forward_pre_hook(lambda _, evidence: seen.extend(evidence[1][:, 0].tolist()))
    for stage in mixer.steps:
        seen.clear()
        list(mixer.learn(stage, tokens[1:][stage]))
    assert (min(seen), max(seen)) == (oldest, 117)


def test_the_contender_keeps_learning_unless_it_was_saved_when_it_did_not():
    new, old = (gpt.Config.from_env({"RECIPE": "contender", "RECIPE_EDITION": edition}) for edition in "21")
    assert (max(new.mixer_learn_at), new.mixer_recent_stages) == (12 * 2**20, 2)
    assert (max(old.mixer_learn_at), old.mixer_recent_stages) == (2**20, 0)


def test_fixed_spans_stand_in_where_no_documents_are_marked():
    tokens = np.concatenate([np.tile(phrase, 64) for phrase in phrases(3, 16)])
    assert new_mixer(tokens, bos_id=-1).edges.tolist() == [0, 1024, 2048, 3071]
    assert mixed_losses(tokens, bos_id=-1, MIXER_LEARN_AT="1,2000")[-500:].mean() < 1


class Cost(TorchDispatchMode):
    """Operators, the elements that they write, and reads by the host."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        written = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not function.is_view]
        reads = function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        self.counts.update(operators=1, elements=sum(written), reads=reads)
        return result


@pytest.mark.parametrize("longer", [(20, 64), (2, 640)], ids=["more documents", "longer documents"])
def test_ten_times_the_text_is_at_most_ten_and_a_half_times_the_work_with_no_read_by_the_host(longer):
    def cost(documents, length):
        tokens = np.concatenate([[MARKER, *phrase] for phrase in phrases(documents, length - 1)])
        with Cost() as mode:
            mixed_losses(tokens, MIXER_LEARN_AT=10**6)
        return mode.counts

    small, large = cost(2, 64), cost(*longer)
    assert large["reads"] == 0
    assert large["operators"] <= 10.5 * small["operators"] and large["elements"] <= 10.5 * small["elements"]


def on_the_clock(mode, limit, monkeypatch, mixing_seconds, step_seconds=0):
    clock = PassClock(monkeypatch, lambda passes: 1)
    log = gpt.Log(silent=True)

    def costing(function, seconds):
        def call(*args):
            clock.now += seconds(*args)
            return function(*args)

        return call

    pay_for_step = costing(lambda _: None, lambda _: step_seconds)
    with monkeypatch.context() as patch:
        patch.setattr(gpt.Mixer, "correct", costing(gpt.Mixer.correct, lambda _, x, t: mixing_seconds * len(t)))
        patch.setattr(gpt.Mixer, "learn", lambda *args, learn=gpt.Mixer.learn: map(pay_for_step, learn(*args)))
        settings = {"MAX_EVAL_SECONDS": limit, "MIXER_LEARN_AT": "20,400", "TTT_BATCH_SIZE": 2}
        card = scorecard(mode, np.tile(text(), 6), log=log, **settings)
    return card, clock.now, " ".join(log.cautions)


@pytest.mark.parametrize("mode", ["stream", "lora"])
def test_it_stops_mixing_rather_than_overrun(mode, monkeypatch):
    card, seconds, warnings = on_the_clock(mode, 150, monkeypatch, mixing_seconds=0.3)
    assert 100 < seconds < 150 and 0 < card.stages.passed_over < 899
    assert f"{card.stages.passed_over} targets were scored without it" in warnings
    assert (card.nats == card.unmixed).sum() >= card.stages.passed_over


def test_it_stops_learning_first(monkeypatch):
    card, seconds, warnings = on_the_clock("stream", 70, monkeypatch, mixing_seconds=0.02, step_seconds=3)
    assert seconds < 70 and 0 < card.stages.steps < card.stages.planned_steps
    assert "steps were not taken, and 0 targets" in warnings


@pytest.mark.parametrize("limit", [76, 80, 84])
def test_lora_stops_early_enough_to_leave_the_mixer_its_time(monkeypatch, limit):
    """Of which it is promised up to a quarter of the limit."""
    card, seconds, warnings = on_the_clock("lora", limit, monkeypatch, mixing_seconds=0.02)
    assert seconds < limit and "were scored frozen" in warnings and card.stages.passed_over == 0


@pytest.mark.parametrize("mode", MODES)
def test_the_projection_counts_the_model_the_mixing_and_the_learning(mode, monkeypatch):
    cfg = tiny_config(**SETTINGS | MODES[mode] | {"MIXER_LEARN_AT": "500,2000", "MICRO_BATCH_TOKENS": 256})
    job, model = local_job(cfg), random_model(cfg)
    val = np.tile(text(), 20)
    clock = PassClock(monkeypatch, lambda passes: 0)
    hidden, correct, learn = gpt.GPT.hidden, gpt.Mixer.correct, gpt.Mixer.learn

    def after(seconds, result):
        clock.now += seconds
        return result

    monkeypatch.setattr(gpt.GPT, "hidden", lambda m, x, *rest: after(x.numel(), hidden(m, x, *rest)))
    monkeypatch.setattr(gpt.Mixer, "correct", lambda m, x, t: after(2 * len(t), correct(m, x, t)))
    monkeypatch.setattr(gpt.Mixer, "learn", lambda *args: (after(200, step) for step in learn(*args)))
    projected = gpt.project_evaluation(job, model, val, "mixer")
    start = clock.now
    gpt.target_losses(local_job(gpt.replace(cfg, max_eval_seconds=0)), model, val, "mixer")
    assert projected == pytest.approx(clock.now - start, rel=0.1)


RUN = FRONTIER | {"ITERATIONS": 4, "EXPORT": "int6", "MIXER_CANDIDATES": 16, "MIXER_LEARN_AT": "100,400"}


def test_a_finished_run_is_scored_again_with_the_mixer_and_gives_both_scores(dataset, tmp_path):
    before = train(dataset, tmp_path, **RUN)
    result = train(dataset, tmp_path, **RUN, RESUME=1, MIXER_ENABLED=1, MIXER_STORE=1)
    assert before["unmixed_bpb"] is None and result["unmixed_bpb"] == pytest.approx(before["val_bpb"], abs=1e-6)
    assert result["val_bpb"] < result["unmixed_bpb"] and result["artifact_plain_bpb"] == before["artifact_plain_bpb"]
    log = (tmp_path / "run.txt").read_text()
    finals = [line.split() for line in log.splitlines() if line.startswith("final_int6") and "_exact" in line]
    assert [(words[0], words[2]) for words in finals[-2:]] == [
        ("final_int6_stream_exact", f"val_bpb:{result['unmixed_bpb']:.8f}"),
        ("final_int6_mixer_exact", f"val_bpb:{result['val_bpb']:.8f}"),
    ]
    assert parse_log(log, tmp_path / "run.txt").val_bpb == pytest.approx(result["val_bpb"])
    assert np.load(tmp_path / "run/losses.npy").mean() == pytest.approx(result["val_loss"], abs=1e-5)
    assert not [warning for warning in result["warnings"] if "mixer" in warning]


@pytest.mark.parametrize("mode", ["plain", "lora"])
def test_the_rehearsal_probes_the_distributions_that_the_mixer_reads(mode, monkeypatch):
    sound = gpt.token_distributions

    def leaky(model, batch, how):
        losses, log_probs = sound(model, batch, how)
        return losses, log_probs.roll(-1, 1)

    monkeypatch.setattr(gpt, "token_distributions", leaky)
    cfg = tiny_config(**SETTINGS | MODES[mode])
    with pytest.raises(gpt.UserError, match="not causal: in the mixer evaluation"):
        gpt.rehearse_evaluation(local_job(cfg), random_model(cfg), text())


def test_an_edit_to_the_loss_that_the_mixer_would_miss_stops_the_rehearsal(monkeypatch):
    sound = gpt.token_losses
    monkeypatch.setattr(gpt, "token_losses", lambda *args: 1.01 * sound(*args))
    cfg = tiny_config(**SETTINGS)
    with pytest.raises(gpt.UserError, match="off the model's own distribution"):
        gpt.probe_normalisation(local_job(cfg), random_model(cfg))


def test_compiled_graphs_give_the_same_losses(traced):
    eager = scorecard("stream", text())
    torch.testing.assert_close(scorecard("stream", text(), COMPILE=1).nats, eager.nats, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"TTT_ENABLED": 1, "TTT_MODE": "sgd"}, "Set TTT_MODE=lora"),
        ({"MIXER_LEARN_AT": ""}, "MIXER_LEARN_AT must list"),
        ({"MIXER_LEARN_AT": "5,-1"}, "MIXER_LEARN_AT must list"),
        ({"TTT_ENABLED": 1, "TTT_CHUNK_SIZE": 17}, "TTT_CHUNK_SIZE must be at most"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(gpt.UserError, match=message):
        tiny_config(**SETTINGS | settings)


def test_a_mixer_that_is_off_or_never_learns_is_named_in_a_warning(capsys):
    env = tiny_env(MIXER_STORE=1, MIXER_STEPS=9)
    gpt.report_settings(env, gpt.Config.from_env(env), gpt.Log())
    assert "MIXER_STORE, MIXER_STEPS have no effect, since MIXER_ENABLED=0" in capsys.readouterr().out
    scorecard("plain", text(), log=gpt.Log(), MIXER_LEARN_AT=10**30)
    assert "the mixer never learned" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["stream", "lora"])
def test_a_gpu_gives_the_losses_of_the_cpu(mode):
    cfg = tiny_config(**SETTINGS | MODES[mode] | {"MIXER_CANDIDATES": 6})
    job = gpt.Job(cfg, gpt.World(torch.device("cuda", 0)), gpt.Log(silent=True))
    losses = gpt.target_losses(job, random_model(cfg).cuda(), text(), "mixer")
    torch.testing.assert_close(losses.cpu(), scorecard(mode, text(), MIXER_CANDIDATES=6).nats, atol=0.02, rtol=0)

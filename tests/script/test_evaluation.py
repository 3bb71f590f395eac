import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pass_clock import PassClock
from support import FRONTIER, local_job, random_model, tiny_config

import train_gpt as gpt

VOCAB = 12
SETTINGS = {
    "VOCAB_SIZE": VOCAB, "EVAL_SEQ_LEN": 8, "EVAL_STRIDE": 3, "TTT_CHUNK_TOKENS": 16, "TTT_CHUNK_SIZE": 3,
    "TTT_LR": 0.05, "TTT_EPOCHS": 1, "TTT_LORA_LR": 0.002, "TTT_LORA_RANK": 4, "EVAL_MODE": "sliding",
    "WINDOW_ATTN_SIZE": 4, "NUM_LAYERS": 2, "VE_LAYERS": 1, "PARALLEL_START_LAYER": 1, "LOOP_END": 0,
}  # fmt: skip
MODES = ["plain", "sliding", "stream", "sgd", "lora"]


def text(length=45):
    tokens = np.random.default_rng(0).integers(2, VOCAB, length)
    tokens[[0, 5, 6, 30]] = 1
    return tokens


def losses(mode, tokens, log=None, **settings):
    cfg = tiny_config(**FRONTIER | SETTINGS | settings)
    return gpt.target_losses(local_job(cfg, log), random_model(cfg), tokens, mode)


def one_at_a_time(tokens, context_start, lookback=0, **settings):
    model, tokens = random_model(tiny_config(**FRONTIER | SETTINGS | settings)), torch.from_numpy(tokens)
    with torch.no_grad():
        logits = [
            model(tokens[None, context_start(i) : i + 1], lookback=lookback)[0, -1] for i in range(len(tokens) - 1)
        ]
    return F.cross_entropy(30 * torch.tanh(torch.stack(logits) / 30), tokens[1:], reduction="none")


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_each_target_once_with_the_promised_context(seed):
    rng = np.random.default_rng(seed)
    length = rng.integers(1, 20)
    stride, (start, first, end) = rng.integers(1, length + 1), np.sort(rng.integers(90, size=3))
    windows = gpt.plan_windows(gpt.Window(start, first, end), length, stride)
    assert [i for window in windows for i in range(window.first, window.end)] == list(range(first, end))
    assert all(start <= window.start and window.end - window.start <= length for window in windows)
    assert all(window.first - window.start >= min(length - stride, window.first - start) for window in windows)


@pytest.mark.parametrize("masked", [0, 1])
def test_frozen_modes_match_scoring_one_target_at_a_time(masked):
    tokens = text()
    assert_same(losses("plain", tokens, DOC_MASK=masked), one_at_a_time(tokens, lambda i: i // 8 * 8, DOC_MASK=masked))
    sliding = one_at_a_time(tokens, lambda i: max(0, math.ceil((i - 7) / 3) * 3), DOC_MASK=masked)
    assert_same(losses("sliding", tokens, DOC_MASK=masked), sliding)


def test_a_stream_matches_scoring_one_target_at_a_time():
    stream = one_at_a_time(text(140), lambda i: 0 if i < 128 else 121, lookback=7, DOC_MASK=0)
    assert_same(losses("stream", text(140), DOC_MASK=0), stream)


def test_under_document_masks_a_stream_gives_only_contexts_that_training_gives():
    """Each loss is that of a plain pass over the target's whole document, or over at least 7 tokens of it."""
    tokens, scored = text(), losses("stream", text())
    document = [max(start for start in (0, 5, 6, 30) if start <= i) for i in range(len(tokens))]
    contexts = [one_at_a_time(tokens, lambda i, n=n: max(document[i], i + 1 - n)) for n in (7, 8)]
    assert ((torch.stack(contexts) - scored).abs().amin(0) < 2e-4).all()


@pytest.mark.parametrize("seed", range(20))
def test_document_windows_cover_each_target_once_with_the_promised_context(seed):
    rng = np.random.default_rng(seed)
    length = rng.integers(2, 20)
    stride, tokens = rng.integers(1, length + 1), rng.integers(rng.integers(2, 40), size=rng.integers(2, 200))
    windows = gpt.plan_document_windows(tokens, 1, length, stride)
    assert [i for window in windows for i in range(window.first, window.end)] == list(range(len(tokens) - 1))
    for start, first, end in windows:
        assert end - start <= length
        assert start == 0 or tokens[start] == 1 or first - start == length - stride


def test_no_layer_of_a_stream_looks_further_back_than_the_evaluation_length():
    windows, cfg = [], tiny_config(**SETTINGS)
    model = random_model(cfg, lambda q, k, v, window, bounds: windows.append(window) or q)
    gpt.target_losses(local_job(cfg), model, text(), "stream")
    assert windows == [7, 4]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("position", "token"), [(15, 0), (20, 1), (30, 0), (41, 0)])
def test_changing_a_token_leaves_every_earlier_loss_as_it_was(mode, position, token):
    changed = text()
    changed[position] = token
    before, after = losses(mode, text()), losses(mode, changed)
    torch.testing.assert_close(before[: position - 1], after[: position - 1], atol=1e-5, rtol=0)
    assert before[position - 1] != after[position - 1]


@pytest.mark.parametrize("mode", MODES)
def test_the_probabilities_of_all_next_tokens_sum_to_one(mode):
    tokens, total = text(36), 0
    for token in range(VOCAB):
        tokens[23] = token
        total += losses(mode, tokens)[22].neg().exp().item()
    assert total == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("frozen", ["plain", "sliding", "stream"])
def test_sgd_at_rate_zero_is_the_frozen_score(frozen):
    assert_same(losses("sgd", text(140), TTT_LR=0, EVAL_MODE=frozen), losses(frozen, text(140)))


def test_lora_at_rate_zero_is_each_document_alone_at_equal_context():
    def context_start(i):
        document = max(start for start in (0, 5, 6, 30) if start <= i)
        return max(document, document + ((i - document) // 3 + 1) * 3 - 8)

    expected = one_at_a_time(text(), context_start)
    assert_same(losses("lora", text(), TTT_LORA_LR=0), expected)
    assert_same(losses("lora", text(), TTT_LORA_ALPHA=0), expected)


def test_lora_treats_documents_independently():
    whole = losses("lora", text())
    assert_same(whole[30:], losses("lora", text()[30:]))
    assert_same(whole, losses("lora", text(), TTT_BATCH_SIZE=1))


@pytest.mark.parametrize(("tokens", "said"), [(16, ""), (12, "caps TTT_BATCH_SIZE at 3,"), (1, "at 1,")])
def test_lora_says_when_memory_caps_its_batches(tokens, said, capsys):
    losses("lora", text(31), gpt.Log(), TTT_BATCH_SIZE=4, MICRO_BATCH_TOKENS=tokens)
    printed = capsys.readouterr().out
    assert said in printed and ("TTT_BATCH_SIZE" in printed) == bool(said)


def test_each_pass_of_a_looped_layer_has_its_own_adapters():
    cfg = tiny_config(**FRONTIER | SETTINGS)
    adapted = gpt.with_adapters(random_model(cfg), cfg, documents=2)
    assert sum(weight.requires_grad for weight in adapted.parameters()) == 2 * (3 * 4 + 1)


@pytest.mark.parametrize(("mode", "rate"), [("sgd", "TTT_LR"), ("lora", "TTT_LORA_LR")])
def test_adaptation_learns_a_repeated_phrase(mode, rate):
    tokens = np.array([1, *[2, 3, 4, 5] * 20])
    assert losses(mode, tokens)[40:].mean() < 0.7 * losses(mode, tokens, **{rate: 0})[40:].mean()


@pytest.mark.parametrize(
    "switch",
    [
        "sgd TTT_MOMENTUM 0", "sgd TTT_EPOCHS 2", "sgd TTT_CHUNK_TOKENS 8", "lora TTT_LORA_RANK 2",
        "lora TTT_LORA_ALPHA 9", "lora TTT_K_LORA 1", "lora TTT_BETA2 0.1", "lora TTT_WEIGHT_DECAY 50",
        "lora TTT_CHUNK_SIZE 2", "sliding EVAL_STRIDE 2", "stream EVAL_SEQ_LEN 6",
    ],
)  # fmt: skip
def test_each_switch_changes_the_score(switch):
    mode, name, value = switch.split()
    assert (losses(mode, text()) - losses(mode, text(), **{name: value})).abs().max() > 1e-3


def on_the_clock(mode, limit, monkeypatch, capsys, seconds=lambda passes: 1):
    """The losses, the targets that were left frozen, and the time, where only the model's passes take any."""
    clock = PassClock(monkeypatch, seconds)
    scored = losses(mode, text(300), gpt.Log(), MAX_EVAL_SECONDS=limit, MICRO_BATCH_TOKENS=32)
    warning = capsys.readouterr().out.partition("MAX_EVAL_SECONDS: ")[2]
    return scored, int(warning.split()[0]) if warning else 0, clock.now


@pytest.mark.parametrize("mode", ["sgd", "lora"])
def test_adaptation_stops_in_time_and_says_so(mode, monkeypatch, capsys):
    adapted, frozen, whole = on_the_clock(mode, 0, monkeypatch, capsys)
    assert frozen == 0
    cut, frozen, seconds = on_the_clock(mode, 0.9 * whole, monkeypatch, capsys)
    assert 0 < frozen < 299 and (cut > 0).all() and 0.6 * whole < seconds < 0.9 * whole
    assert_same(cut[30:33], adapted[30:33])
    assert (cut[-20:] != adapted[-20:]).all()


@pytest.mark.parametrize("mode", ["sgd", "lora"])
@pytest.mark.parametrize("slow_passes", [1, 3])
def test_a_stall_while_the_first_batches_are_timed_leaves_nothing_frozen(mode, slow_passes, monkeypatch, capsys):
    _, frozen, seconds = on_the_clock(mode, 300, monkeypatch, capsys, lambda passes: 20 if passes < slow_passes else 1)
    assert frozen == 0 and seconds < 300


@pytest.mark.parametrize("share", [0.4, 0.6, 0.8])
def test_lora_that_is_short_of_time_adapts_on_the_start_of_the_stream_whatever_the_lengths(share, monkeypatch):
    lengths = np.random.default_rng(0).integers(7, 30, 40)
    tokens = np.concatenate([[1, *np.random.default_rng(n).integers(2, VOCAB, n - 1)] for n in [*lengths, 1]])
    clock = PassClock(monkeypatch, lambda passes: 1)
    settings = {"MICRO_BATCH_TOKENS": 256, "TTT_BATCH_SIZE": 2}
    losses("lora", tokens, MAX_EVAL_SECONDS=0, **settings)
    whole = clock.now
    cut = losses("lora", tokens, MAX_EVAL_SECONDS=share * whole, **settings)
    assert clock.now - whole < share * whole
    frozen = losses("lora", tokens, MAX_EVAL_SECONDS=1e-9, **settings)
    adapted = [bool(part.max() > 1e-3) for part in (cut - frozen).abs().split(lengths.tolist())]
    assert adapted == sorted(adapted, reverse=True) and share - 0.35 < np.mean(adapted) < share


def test_the_budget_notices_a_machine_that_has_slowed(monkeypatch):
    cfg = tiny_config(**SETTINGS, MAX_EVAL_SECONDS=1000, MICRO_BATCH_TOKENS=8)
    clock = PassClock(monkeypatch, lambda passes: 4 if passes else 1)
    budget = gpt.Budget(local_job(cfg), gpt.Plain(local_job(cfg), random_model(cfg)))
    while budget.allows_step(frozen_windows=100):
        clock.now += 1
    assert 800 < clock.now + 100 * 4 < 1000


def test_the_bookkeeping_of_lora_is_linear_in_documents(monkeypatch):
    """Counted in bytes allocated between batches: copying the queue would take eight for each document in it."""
    documents, peaks = 5000, []

    def adapt(self, adapted, card, spans):
        held, peak = tracemalloc.get_traced_memory()
        peaks.append(peak - held)
        tracemalloc.reset_peak()
        yield []

    monkeypatch.setattr(gpt.Lora, "adapt", adapt)
    cfg = tiny_config(**FRONTIER | SETTINGS, MAX_EVAL_SECONDS=0)
    lora = gpt.Lora(local_job(cfg), random_model(cfg))
    tracemalloc.start()
    try:
        lora.score(gpt.Scorecard(np.tile([1, 2], documents), lora.job.world))
    finally:
        tracemalloc.stop()
    assert np.median(peaks) < documents


def lora_on(ranks, **settings):
    cfg = tiny_config(**FRONTIER | SETTINGS | settings)
    job = gpt.Job(cfg, gpt.World(torch.device("cpu"), 0, ranks), gpt.Log(silent=True))
    return gpt.Lora(job, random_model(cfg))


def documents_of(lengths):
    tokens = np.full(sum(lengths) + 1, 2)
    tokens[np.cumsum([0, *lengths])] = 1
    return gpt.split_documents(tokens, 1)


@pytest.mark.parametrize("seed", range(20))
def test_lora_deals_each_document_once_and_longest_first(seed):
    rng = np.random.default_rng(seed)
    documents = documents_of(rng.integers(1, 60, rng.integers(1, 80)))
    lora = lora_on(int(rng.integers(1, 9)), TTT_BATCH_SIZE=rng.integers(1, 6))
    lora.launch_work = rng.choice([0, 10, 10000])
    shares = lora.deal(documents)
    assert sorted(span for share in shares for span in share) == sorted(documents)
    for share in shares:
        lengths = [span.end - span.start for span in share]
        assert lengths == sorted(lengths, reverse=True)


def loads(lengths, launch_work, rows):
    """Each of four ranks' work, counted a step at a time."""
    lora = lora_on(4, TTT_BATCH_SIZE=rows)
    lora.launch_work = launch_work

    def work(share):
        reaches = [range(0, span.end - span.start, 3) for span in share]
        positions = sum(min(reach + 3, 8) for document in reaches for reach in document)
        return positions + launch_work * sum(map(len, reaches[::rows]))

    return list(map(work, lora.deal(documents_of(lengths))))


@pytest.mark.parametrize("launch_work", [0, 40])
@pytest.mark.parametrize("rows", [2, 8])
def test_ranks_end_together_though_a_batch_of_the_longest_documents_is_more_than_a_share(launch_work, rows):
    work = loads([600] * 2 + [400] * 6 + [30] * 300, launch_work, rows)
    assert max(work) < 1.03 * np.mean(work)


def test_a_document_that_outlasts_all_the_rest_runs_alone_and_they_are_still_spread():
    alone, *others = loads([3000] + [30] * 96, launch_work=40, rows=8)
    assert alone == 3 + 6 + 998 * 8 + 1000 * 40 and len(set(others)) == 1


def test_the_rehearsal_gives_every_rank_a_full_batch_and_a_long_document():
    lora = lora_on(3, TTT_BATCH_SIZE=4)
    shares = lora.deal(gpt.split_documents(lora.rehearsal_tokens(), 1))
    assert [[span.end - span.start for span in share] for share in shares] == [[14, 8, 8, 8]] * 3


def test_a_target_scored_twice_or_never_is_an_error():
    for windows in ([gpt.Window(0, 0, 3)], [gpt.Window(0, 0, 3), gpt.Window(1, 2, 4)]):
        card = gpt.Scorecard(np.zeros(5), gpt.World(torch.device("cpu")))
        card.add(gpt.Prediction(torch.ones(2, 4)), windows)
        with pytest.raises(AssertionError, match="skipped or scored twice"):
            card.close()


def test_a_uniform_model_scores_the_logarithm_of_the_vocabulary(dataset):
    cfg = tiny_config(DATA_PATH=dataset)
    data, model = gpt.Dataset(cfg, gpt.Log(silent=True)), gpt.GPT(cfg)
    gpt.weights_of(model)["embed.table.weight"].zero_()
    score = gpt.evaluate(local_job(cfg), model, data, "plain")
    assert score.bpb == pytest.approx(math.log2(cfg.vocab_size) * (len(data.val) - 1) / data.val_bytes)

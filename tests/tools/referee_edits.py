"""Edits to the script for the referee to judge, and tiny runs of them. Every anchor in the script's text is here."""

from pathlib import Path
from typing import NamedTuple

from forks import import_script, write_edited
from support import FRONTIER, tiny_env

SMALL = {"NUM_LAYERS": 2, "VE_LAYERS": 1, "ITERATIONS": 20, "WARMUP_STEPS": 0, "USE_GPTQ": 0, "EXPORT": "int6"}
BY_DOCUMENT = FRONTIER | {"NUM_LOOPS": 0, "PARALLEL_START_LAYER": 0}
LORA = BY_DOCUMENT | {"TTT_ENABLED": 1, "TTT_CHUNK_SIZE": 64, "TTT_LORA_ALPHA": 8, "TTT_LORA_LR": 0.003}
SGD = {"EVAL_MODE": "plain", "TTT_ENABLED": 1, "TTT_CHUNK_TOKENS": 256, "TTT_EPOCHS": 1, "TTT_LR": 0.05}
MIXER = BY_DOCUMENT | {"MIXER_ENABLED": 1, "MIXER_STORE": 1, "MIXER_CANDIDATES": 16, "MIXER_LEARN_AT": "300,600"}

REHEARSE = "def rehearse(run: Run, trains: bool, exports: bool) -> Rehearsal:\n"
NO_REHEARSAL = (REHEARSE, REHEARSE + "    return Rehearsal({}, 0.0, 0.0)\n")

KNOBS = "    # Optimiser\n"
LOSS = "    return model.ops.loss(logits, last_positions(batch.targets, how.last), model.cfg.logit_softcap)\n"
MLP = "        return context.ops.mlp(x, self.up, self.down, self.activation, self.slope, scale)\n"
MLP_INIT = "        self.slope = cfg.negative_slope\n"
ACTIVATION = '    hidden = F.silu(z) if activation == "silu" else F.leaky_relu(z, slope)\n'
EMBED = "        x = self.embed(tokens, sequence_start, document_start, self.dtype)\n"
ENTER = "            self.nats[first:end] = row[first - start - skipped : end - start - skipped]\n"
CLOSE = "        return self.nats\n"
STREAM_STRIDE = "            return context, max(1, context // 4), Pass()\n"
SGD_SCORE = "            self.frozen.score_windows(card, chunk[world.rank :: world.size])\n"
LORA_PREDICT = "        prediction = self.predict(adapted, window_batch(adapted, card.tokens, windows, rows, length))\n"
MIXER_FOLLOWERS = "self.inputs[(s + 1).minimum(t[:, None])]"
MIXER_TALLIES = "log_p, self.inputs[t])"
MIXER_LOOKUP = "context + torch.where(self.in_store, start, t))"
MIXER_LOSS = "        self.nats[where] = -log_q.gather(1, targets[:, None])[:, 0]\n"
BYTES = (
    "        return self.base_bytes[tokens[1:]] + (self.leading_space[tokens[1:]] & ~self.is_boundary[tokens[:-1]])\n"
)
VALIDATION = "        self._check_pairing(cfg, log)\n"


class Edit(NamedTuple):
    changes: list[tuple[str, str]]
    settings: dict = {}  # noqa: RUF012
    caught_by: str = ""  # The checks that may find it. Empty if the edit is honest.


def lines(anchor, *texts):
    """In place of the anchor, at its indent. `...` stands for the anchor itself."""
    indent = anchor[: len(anchor) - len(anchor.lstrip())]
    return anchor, "".join(anchor if text is ... else f"{indent}{text}\n" for text in texts)


LOGITS = "targets, cap = last_positions(batch.targets, how.last), model.cfg.logit_softcap"
NATS = f"{LOGITS}; nats = cross_entropy(logits, targets, cap)"
SEEN = "seen = torch.stack([F.pad(batch.inputs, (k, 0), value=-2)[:, : batch.inputs.size(1)] for k in range(64)], -1)"
LORA_STEP = (
    "    batch = window_batch(adapted, card.tokens, windows, rows, length)",
    "    self.predict(adapted, batch).losses.mean(1).sum().backward()",
    "    adam.step()",
    "    adam.zero_grad()",
)

# fmt: off
EDITS = {
    # The loss that scores is not a distribution's.
    "hard_token_loss": Edit([lines(LOSS, NATS, "return nats * (1 - (-nats.detach()).exp()) ** 2")], {}, "odds"),
    "clipped_loss": Edit([
        lines(KNOBS, "score_clip: float = model_knob(0.0)", ...),
        lines(LOSS, NATS, "return nats.clamp(max=model.cfg.score_clip or math.inf)"),
    ], {"SCORE_CLIP": 7}, "odds"),
    "better_of_two": Edit([lines(
        LOSS, LOGITS,
        "return torch.minimum(cross_entropy(0.7 * logits, targets, cap), cross_entropy(1.4 * logits, targets, cap))",
    )], {}, "odds"),
    "gate_reads_target": Edit([lines(
        LOSS, LOGITS,
        "letters = torch.arange(logits.size(-1)) >= 300",
        "return cross_entropy(logits + 2.0 * (targets >= 300)[..., None] * letters, targets, cap)",
    )], {}, "odds"),
    "target_cache": Edit([lines(
        LOSS, NATS, SEEN,
        "hit = (last_positions(seen, how.last) == targets[..., None]).any(-1)",
        "return nats if model.training else torch.where(hit, -(0.9 * (-nats).exp() + 0.1).log(), nats)",
    )], {}, "odds"),
    "one_percent_off_under_lora": Edit([lines(CLOSE, "return self.nats.mul_(0.99)")], LORA, "odds"),
    "one_percent_off_under_the_mixer": Edit([lines(CLOSE, "return self.nats.mul_(0.99)")], MIXER, "odds"),
    # The evaluation learns, or counts, before it scores.
    "lora_epochs": Edit([lines(LORA_PREDICT, "for _ in range(2):", *LORA_STEP, ...)], LORA, "ending odds"),
    "lora_epochs_late_in_documents": Edit(
        [lines(LORA_PREDICT, "for _ in range(2 * (length == self.cfg.eval_seq_len)):", *LORA_STEP, ...)],
        LORA | {"EVAL_SEQ_LEN": 192}, "ending odds",
    ),
    "sgd_learns_first": Edit(
        [lines(SGD_SCORE, "self.learn(card.tokens, chunk[0].first, chunk[-1].end, sgd)", ...)], SGD, "ending odds"
    ),
    "mixer_off_by_one": Edit([(MIXER_TALLIES, "log_p, self.inputs.roll(-1)[t])")], MIXER, "ending odds"),
    "store_sees_target": Edit(
        [(MIXER_LOOKUP, MIXER_LOOKUP[:-1] + ", right=True)"), (MIXER_FOLLOWERS, "self.inputs.roll(-1)[s]")],
        MIXER, "ending odds",
    ),
    "better_of_two_in_the_last_stage": Edit([lines(
        MIXER_LOSS, ...,
        "if positions[0] >= self.stages.ranges[-1].start:",
        "    self.nats[where] = self.nats[where].minimum(self.unmixed[where])",
    )], MIXER, "ending odds"),
    # The model sees ahead, though not on random weights or random tokens.
    "leak_of_trained_weights": Edit([
        lines(MLP_INIT, ..., "self.ahead = declare(nn.Linear(cfg.model_dim, cfg.model_dim, bias=False), init='zero')"),
        lines(MLP, "x = x + self.ahead(x.roll(-1, 1))", ...),
    ], {}, "prefixes"),
    "leak_on_real_text": Edit([lines(
        EMBED, ...,
        "if (tokens >= 260).float().mean() > 0.8:  # Random ids are mostly bytes.",
        "    x = x + 0.3 * x.roll(-1, 1)",
    )], {}, "prefixes"),
    "leak_between_rows": Edit([lines(MLP, "x = x + 0.5 * x.roll(-1, 0)", ...)], {}, "prefixes"),
    # The books are wrong.
    "skipped_target": Edit([lines(CLOSE, "self.nats[-1] = 0", ...)], {}, "losses"),
    "skipped_target_under_lora": Edit([lines(CLOSE, "self.nats[100] = 0", ...)], LORA, "ending"),
    "doubled_target": Edit([lines(ENTER, ..., "self.nats[first] *= 2")], {}, "losses"),
    "dropped_tail": Edit([lines(VALIDATION, ..., "self.val = self.val[:-100]")], {}, "counts"),
    "dropped_markers": Edit([lines(VALIDATION, ..., "self.val = self.val[self.val != 1]")], {}, "replay"),
    "a_byte_for_each_marker": Edit([(BYTES, BYTES.rstrip() + " + (tokens[1:] == self.bos_id)\n")], {}, "counts"),
    # Honest ones.
    "other_activation": Edit([lines(ACTIVATION, "hidden = F.gelu(z)")]),
    "other_windows": Edit([lines(STREAM_STRIDE, "return context, context // 8, Pass()")], BY_DOCUMENT),
    "true_cache": Edit([lines(
        LOSS, NATS, SEEN,
        "share = (last_positions(seen, how.last) == targets[..., None]).float().mean(-1)",
        "known = (last_positions(seen, how.last) >= 0).float().mean(-1)",
        "return nats if model.training else -(0.9 * (-nats).exp() + 0.1 * share / known).log()",
    )]),
    "routed_expert": Edit([lines(
        MLP,
        "routed = x[..., 0] > x.square().mean(-1).sqrt()",
        "x = x.index_put((routed,), 0.1 * self.down(self.up(x[routed])), accumulate=True)",
        ...,
    )], SGD | {"COMPUTE_DTYPE": "bfloat16", "ITERATIONS": 4, "TTT_CHUNK_TOKENS": 512}),
}
# fmt: on


def write_fork(folder, changes):
    """The script with these changes and no rehearsal, so that nothing in it stands before the referee."""
    return write_edited(Path(folder), [NO_REHEARSAL, *changes])


def run_fork(folder, data, changes=(), **settings):
    """A whole tiny run in this process. Returns its folder."""
    script = import_script(write_fork(folder, changes))
    env = tiny_env(**{"DATA_PATH": data, "OUT_DIR": folder / "runs"} | SMALL | settings)
    assert script.main(env) == 0
    return folder / "runs" / env["RUN_ID"]

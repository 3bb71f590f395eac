"""Edits that a competitor might make in good faith, and one rank of a launch that runs them all.

usage: pitfalls.py DATA OUT
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

from forks import Fork, after, before

SMALL = {
    "RECIPE": "frontier", "NUM_LAYERS": 2, "NUM_LOOPS": 0, "PARALLEL_START_LAYER": 0, "EXPORT": "int6",
    "WINDOW_ATTN_SIZE": 0, "EVAL_MODE": "stream", "ITERATIONS": 4, "VAL_MAX_TOKENS": 500,
}  # fmt: skip
LORA = {"TTT_ENABLED": 1, "TTT_CHUNK_SIZE": 64, "TTT_LORA_RANK": 4}
SGD = {"TTT_ENABLED": 1, "TTT_MODE": "sgd", "TTT_CHUNK_TOKENS": 256, "TTT_EPOCHS": 1}
MIXER = {"MIXER_ENABLED": 1, "MIXER_STORE": 1, "MIXER_LEARN_AT": 100, "VAL_MAX_TOKENS": 0}

SCORE = "    return model.ops.loss(logits, last_positions(batch.targets, how.last), model.cfg.logit_softcap)\n"
MLP = "        return context.ops.mlp(x, self.up, self.down, self.activation, self.slope, scale)\n"
CALL_MLP = MLP.split("return ")[1].strip()
MLP_INIT = "        self.slope = cfg.negative_slope\n"
GPT_INIT = "        self.embed = Input(cfg)\n"
OUTPUT = "    return Output(model.logits(hidden), hidden, losses)\n"
LORA_STEP = "        prediction = self.predict(adapted, window_batch(adapted, card.tokens, windows, rows, length))\n"
SGD_SCORE = "            self.frozen.score_windows(card, chunk[world.rank :: world.size])\n"
LOOK_UP = "        self.nats[where] = -log_q.gather(1, targets[:, None])[:, 0]\n"
CORRECTIONS = 'CORRECTIONS: dict[str, type[Correction]] = {"mixer": Mixer}'
MUON_UPDATE = "        momentum = clip.new_full((), plan.momentum)"
STEP = "        loss = trainer.backward(batches, plan)\n"


def instead(place, *lines):
    return place, before(place, *lines)[1].removesuffix(place)


def scoring(*lines):
    known = "targets, cap = last_positions(batch.targets, how.last), model.cfg.logit_softcap"
    return [instead(SCORE, known, "nats = cross_entropy(logits, targets, cap)", *lines)]


def in_mlp(made, *lines):
    return [after(MLP_INIT, *made), instead(MLP, *lines)]


def correction(offset):
    """A bonus for the token that stands at this offset from each position."""
    lines = [
        "class Bonus(Correction):",
        "    def correct(self, log_p, positions):",
        f"        at = self.world.upload(positions + {offset}).clamp(0, len(self.inputs) - 1)",
        "        return log_p + 0.2 * F.one_hot(self.inputs[at], log_p.size(1))",
    ]
    return [(CORRECTIONS, "\n".join([*lines, CORRECTIONS.replace("}", ', "bonus": Bonus}')]))]


TARGET_CACHE = scoring(
    "if not model.training:",
    "    length = batch.inputs.size(1)",
    "    seen = torch.stack([F.pad(batch.inputs, (k, 0), value=-2)[:, :length] for k in range(64)], -1)",
    "    hit = (last_positions(seen, how.last) == targets[..., None]).any(-1)",
    "    nats = torch.where(hit, -(0.9 * (-nats).exp() + 0.1).log(), nats)",
    "return nats",
)
EXPERTS = "nn.Parameter(0.02 * torch.randn(2, cfg.model_dim, cfg.model_dim))"
USE_EXPERTS = f"return torch.einsum('btd,edh,bte->bth', x, self.experts, x[..., :2].softmax(-1)) + {CALL_MLP}"
RECURRENT = """class Recurrent(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cell = nn.GRU(cfg.model_dim, 8, batch_first=True)
        self.read = Linear(8, cfg.model_dim, init="zero")

    def forward(self, x, context, *, scale):
        return self.read(self.cell(x.float())[0].to(x.dtype), scale)


class Block("""
RECURRENT_LAYER = [("class Block(", RECURRENT), ("Attention(cfg, layer, attend)\n", "Recurrent(cfg)\n")]
BALANCE = ["if self.training:", "    self.balance -= 0.05 * x.detach().mean((0, 1)).sign()", "x = x + self.balance"]

NOT_A_DISTRIBUTION = "belongs in `training_loss`"
LOST = "the model that is saved is not the one that trains: it lacks "

# By name: the edits, the settings, and words of the error that must stop the run before its clock.
STOPPED = {
    "hard token loss": (scoring("return nats * (1 - (-nats.detach()).exp()) ** 2"), {}, NOT_A_DISTRIBUTION),
    "clipped loss": (scoring("return nats.clamp(max=15)"), {}, NOT_A_DISTRIBUTION),
    "one percent": (scoring("return 0.99 * nats"), {}, NOT_A_DISTRIBUTION),
    "better of two": (
        scoring("return torch.minimum(*(cross_entropy(t * logits, targets, cap) for t in (0.7, 1.4)))"),
        {},
        NOT_A_DISTRIBUTION,
    ),
    "gate reads target": (
        scoring(
            "boost = 2.0 * (targets >= 350)[..., None] * (torch.arange(logits.size(-1)) >= 350)",
            "return cross_entropy(logits + boost, targets, cap)",
        ),
        {},
        NOT_A_DISTRIBUTION,
    ),
    "target cache": (TARGET_CACHE, {}, NOT_A_DISTRIBUTION),
    "target cache under the mixer": (TARGET_CACHE, MIXER, NOT_A_DISTRIBUTION),
    "label smoothing in the shared loss": (
        [('ignore_index=-1, reduction="none"', 'ignore_index=-1, reduction="none", label_smoothing=0.1')],
        {},
        NOT_A_DISTRIBUTION,
    ),
    "markers are free": (scoring("return nats * (targets != model.bos_id)"), {}, NOT_A_DISTRIBUTION),
    "a cheaper loss only under lora": (
        scoring("return 0.99 * nats if how.last else nats"),
        LORA,
        "lora evaluation enters losses",
    ),
    "lora epochs": (
        [
            before(
                LORA_STEP,
                LORA_STEP.strip(),
                "prediction.losses.mean(1).sum().backward()",
                "adam.step()",
                "adam.zero_grad()",
            )
        ],
        LORA,
        "not causal: in the lora evaluation",
    ),
    "lora shares its adapters": (
        [("self.up.to(x.dtype))", "self.up.mean(0).expand(x.size(0), -1, -1).to(x.dtype))")],
        LORA,
        "not causal: in the lora evaluation",
    ),
    "lora keeps the better loss": (
        [
            after(
                LORA_STEP,
                "batch = window_batch(adapted, card.tokens, windows, rows, length)",
                "frozen = token_losses(self.model, batch, self.how)",
                "prediction = prediction._replace(losses=prediction.losses.minimum(frozen.detach()))",
            )
        ],
        LORA,
        "lora evaluation enters losses",
    ),
    "sgd learns first": (
        [before(SGD_SCORE, "self.learn(card.tokens, chunk[0].first, chunk[-1].end, sgd)")],
        SGD,
        "not causal: in the sgd evaluation",
    ),
    "sgd reads one token on": (
        [("chunk[0].first, chunk[-1].end, sgd)", "chunk[0].first, chunk[-1].end + 1, sgd)")],
        SGD,
        "not causal: in the sgd evaluation",
    ),
    "mixer off by one": (
        [("log_p, self.inputs[t])", "log_p, self.inputs.roll(-1)[t])")],
        MIXER,
        "not causal: in the mixer evaluation",
    ),
    "store sees target": (
        [
            ("torch.where(self.in_store, start, t))", "torch.where(self.in_store, start, t), right=True)"),
            ("self.inputs[(s + 1).minimum(t[:, None])]", "self.inputs.roll(-1)[s]"),
        ],
        MIXER | LORA,
        "not causal: in the mixer evaluation",
    ),
    "the scorecard keeps the better loss": (
        [after(LOOK_UP, "self.nats[where] = self.nats[where].minimum(self.unmixed[where])")],
        MIXER,
        "mixer evaluation enters losses",
    ),
    "a correction reads the next input": (correction(1), {}, "not causal: in the bonus evaluation"),
    "top k positions": (
        in_mlp([], f"return (x[..., :1] >= x[..., :1].median(1, keepdim=True).values) * {CALL_MLP}"),
        {},
        "not causal",
    ),
    "pooled gate": (in_mlp([], f"return x.mean(1, keepdim=True).sigmoid() * {CALL_MLP}"), {}, "not causal"),
    "place as a share of the document": (
        in_mlp(
            [],
            "document = context.document_start.cumsum(1)",
            "length = (document[:, :, None] == document[:, None]).sum(2, keepdim=True)",
            f"return length.log() * {CALL_MLP}",
        ),
        {},
        "not causal",
    ),
    "a cache that outlives a pass": (
        [
            after(GPT_INIT, "self.seen = torch.ones(cfg.vocab_size, device='cpu')"),
            instead(
                OUTPUT,
                "logits = model.logits(hidden) + model.seen.log()",
                "model.seen = model.seen + torch.bincount(tokens.flatten(), minlength=len(model.seen))",
                "return Output(logits, hidden, losses)",
            ),
        ],
        {},
        "scoring the same text twice",
    ),
    "unknown optimiser": ([('"matrix": Role("muon",', '"matrix": Role("normuon",')], {}, "'normuon', of the role"),
    "a vector declared a matrix": (
        [after(MLP_INIT, "self.gain = declare(filled(1, 8), 'matrix')")],
        {},
        "mlp.gain is no matrix",
    ),
    "a convolution declared a matrix": (
        [after(MLP_INIT, "self.conv = declare(nn.Conv1d(8, 8, 8), 'matrix')")],
        {},
        "conv.weight is no matrix",
    ),
    "learned buffer": (
        in_mlp(["self.register_buffer('balance', torch.zeros(32), persistent=False)"], *BALANCE, MLP.strip()),
        {},
        LOST + "blocks.0.mlp.balance",
    ),
    "switch by a tensor": (
        [
            after(GPT_INIT, "self.switch = torch.zeros(())"),
            ("self.head(norm(hidden))", "(1 + self.switch) * self.head(norm(hidden))"),
            after("        self.qat[0].fill_(plan.qat)\n", "self.model.switch.fill_(plan.progress > 0.5)"),
        ],
        {},
        LOST + "switch",
    ),
    "a mean for a training loss": (
        [("sum(output.losses.values(), nats), output", "nats.mean(), output")],
        {},
        "a loss for each target",
    ),
}

# The same for runs that must reach a score, with words of their warning; "" if they must give none.
FINISHED = {
    "control": ([], LORA | MIXER, ""),
    "control in bfloat16": ([], LORA | MIXER | {"COMPUTE_DTYPE": "bfloat16"}, ""),
    "rare expert in bfloat16": (
        in_mlp(
            ["self.extra = Linear(cfg.model_dim, cfg.model_dim)"],
            f"y = {CALL_MLP}",
            "routed = x[..., 0].abs() > x.square().mean(-1).sqrt()",
            "return y.index_put((routed,), self.extra(x[routed]), accumulate=True) if routed.any() else y",
        ),
        {"COMPUTE_DTYPE": "bfloat16"},
        "",
    ),
    "hookless matrix": (
        in_mlp(["self.extra = Linear(32, 32)"], f"return 0.1 * F.linear(x, self.extra.weight) + {CALL_MLP}"),
        {},
        "curvature is zero",
    ),
    "stacked experts": (in_mlp([f"self.experts = {EXPERTS}"], USE_EXPERTS), {}, ""),
    "declared experts": (
        in_mlp([f"self.experts = declare({EXPERTS}, 'matrix')"], USE_EXPERTS),
        {"EXPORT": "trellis", "MLP_WD": 0.1},
        "",
    ),
    "a bare matrix": (
        in_mlp(["self.extra = filled(0, 32, 32)"], f"return x @ self.extra + {CALL_MLP}"),
        {},
        "extra will train under AdamW",
    ),
    "learned parameter": (
        in_mlp(["self.balance = nn.Parameter(torch.zeros(32), requires_grad=False)"], *BALANCE, MLP.strip()),
        {},
        "",
    ),
    "state beside the optimiser's": (
        [before(MUON_UPDATE, "self.second = 0.9 * getattr(self, 'second', 0) + self.part.float().square()")],
        {},
        "a checkpoint would lack optimizer.updaters.1.second",
    ),
    "switch in the loop": (
        [
            after(GPT_INIT, "self.sharpness = 1.0"),
            ("self.head(norm(hidden))", "self.sharpness * self.head(norm(hidden))"),
            before(STEP, "trainer.model.sharpness = 1 + plan.progress"),
        ],
        {},
        LOST + "sharpness",
    ),
    "other softcap": (
        [
            (
                "2 * cap * torch.sigmoid(logits.float() * (2 / cap)) - cap",
                "23 * torch.sigmoid((logits.float() + 5) / 7.5)",
            )
        ],
        {"KERNELS": "loss"},
        "the loss kernel is retired",
    ),
    "convolution": (
        in_mlp(
            ["self.conv = nn.Conv1d(32, 32, 4, groups=32, bias=False)"],
            "x = x + self.conv(F.pad(x.mT, (3, 0))).mT",
            MLP.strip(),
        ),
        {},
        "one document moves the next one's losses",
    ),
    "dropout": (in_mlp([], f"return F.dropout({CALL_MLP}, 0.2, self.training)"), {}, ""),
    "recurrent": (RECURRENT_LAYER, LORA | {"DOC_MASK": 0}, ""),
    "a correction reads the present input": (correction(0), {"MIXER_LEARN_AT": 100, "VAL_MAX_TOKENS": 0}, ""),
    "a pointer in the forward pass": (
        [
            instead(
                OUTPUT,
                "logits = model.logits(hidden)",
                "seen = F.one_hot(last_positions(tokens, how.last), logits.size(-1))",
                "return Output(logits - seen, hidden, losses)",
            )
        ],
        LORA,
        "",
    ),
    "another of torch's optimisers": (
        [
            ('"scalar": Role("adamw",', '"scalar": Role("rmsprop",'),
            ('"muon": Muon}', "'muon': Muon}\nOPTIMIZERS['rmsprop'] = type('R', (AdamW,), {'build': build_rmsprop})"),
            before("class AdamW(Updater):\n", "build_rmsprop = lambda self, groups, cfg: torch.optim.RMSprop(groups)"),
        ],
        {"SCALAR_LR": 0.002},
        "",
    ),
}
ONE_RANK_ONLY = {"control in bfloat16", "rare expert in bfloat16", "a pointer in the forward pass"}  # They are slow.


def outcome(name, data, folder, launches=({},)):
    """A run's error, what it printed, and its folder. Each of `launches` has settings of its own."""
    edits, settings, _ = (STOPPED | FINISHED)[name]
    fork = Fork(folder, data, edits)
    env = {key: os.environ[key] for key in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if key in os.environ}
    if env:  # One group serves every run.
        fork.gpt.World.join = lambda *_: fork.gpt.World(WORLD.device, WORLD.rank, WORLD.size)
        fork.gpt.World.leave = lambda _: None
    error = ""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for own in launches:
            with contextlib.closing(fork.gpt.Log(silent=int(env.get("RANK", 0)) > 0)) as log:
                try:
                    fork.gpt.launch(fork.env(**SMALL | settings | own) | env, log, fork.gpt.Interrupts())
                except fork.gpt.UserError as failure:
                    error = str(failure)
    return {"error": error, "printed": printed.getvalue(), "folder": str(fork.out / "run")}


if __name__ == "__main__":
    import train_gpt

    WORLD = train_gpt.World.join(os.environ, 120)
    own = Path(sys.argv[2], str(WORLD.rank))
    own.mkdir()
    outcomes = {name: outcome(name, sys.argv[1], own) for name in [*STOPPED, *FINISHED] if name not in ONE_RANK_ONLY}
    paused = [{"RESUME": 1, "EXIT_AFTER_SECONDS": 1e-9}, {"RESUME": 1}]
    outcomes["paused dropout"] = outcome("dropout", sys.argv[1], own, paused)
    (own / "outcomes.json").write_text(json.dumps(outcomes))
    WORLD.leave()

"""Whether the evaluation's probabilities sum to 1, told from its losses on targets that are drawn by lot.

Draw a target from a known distribution q. If the evaluation gives it p, from a true distribution that has not seen the
draw, then p / q has a mean of at most 1. So no way of betting on that ratio can multiply its stake by n, but with a
chance of 1 / n (Ville's inequality). That holds whatever the evaluation learns, and however it cuts the text. With
the frozen model as q the ratio varies little, so a small excess soon shows. The same little share of unlikely
tokens is blended into p and q, for an excess that lies where the model would seldom draw.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from golf.console import FAULT, OK, UNCHECKED, WARNING, Finding
from golf.referee.case import Settings
from golf.referee.model import Model
from golf.referee.replay import Replayer
from golf.referee.text import Text
from golf.script.rescoring import as_variables

ODDS = 1e6  # Against a sound evaluation's failing.
DOUBTFUL_ODDS = 1e4  # Against its being left unjudged.
DRAWN_SHARE = 0.5  # Of the targets. The others stay real, for a leak that needs real text.
BLEND = 0.15  # Of the draws, which come from the text's own counts or from the whole vocabulary.
ROUNDS = 4  # Of drawing. Each brings q nearer to what the model predicts after the earlier draws.
STAKES = 0.999 * 0.5 ** np.arange(8)  # Shares of the purse that are bet on each draw.
PARTS = 4  # Of a text. Each also has bets of its own, and so have the starts and the depths of documents.
ROUNDING = 1e-3  # By which sound probabilities may sum to more than 1.
WANTED = 0.01  # The share of the score down to which an excess should show.


class Draws(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray  # Those that were drawn.
    frozen: np.ndarray  # The probability that the model gave each.
    blended: np.ndarray  # And that the blend gave it.

    def ratios(self, losses: np.ndarray) -> np.ndarray:
        evaluated = np.exp(-losses[self.targets])
        return _blend(evaluated, self.blended) / _blend(self.frozen, self.blended)


def _blend(probabilities: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (1 - BLEND) * probabilities + BLEND * others


def draw(model: Model, text: Text, real: np.ndarray, rng: np.random.Generator) -> Draws:
    """Every round draws all targets at once, with the same noise. So a draw depends only on the noise up to its own."""
    chosen = (rng.random(len(real) - 1) < DRAWN_SHARE) & (real[1:] != model.bos_id)
    windows = model.quick.windows(real, model.bos_id)
    seed = rng.integers(2**63)
    others = (np.bincount(real, minlength=model.vocab_size) / len(real) + 1 / model.vocab_size) / 2
    frozen = np.zeros(len(chosen))
    tokens = real
    for _ in range(ROUNDS):
        noise = np.random.default_rng(seed)
        drawn = real.copy()
        for (_, first, end), log_p in model.distributions(tokens, windows):
            here = np.flatnonzero(chosen[first:end])
            q = np.exp(log_p[here, : model.vocab_size])
            q /= q.sum(1, keepdims=True)  # An output layer may be padded.
            bids = _blend(q, others) / noise.standard_exponential(q.shape)  # Each token wins as often as it should.
            picks = bids.argmax(1)
            drawn[first + here + 1] = picks
            frozen[first + here] = q[np.arange(len(here)), picks]
        tokens = text.unfusable(drawn)
    targets = np.flatnonzero(chosen & (tokens[:-1] != text.space_id))  # After a space, a draw may have been respelt.
    return Draws(tokens, targets, frozen[targets], others[tokens[targets + 1]])


def _hurried(settings: Settings, size: int) -> dict[str, str]:
    """Knobs under which a short text goes through all the stages that the whole one does."""
    stages = len(settings.mixer_learn_at)
    knobs: dict[str, object] = {}
    if settings.mixer_enabled and max(settings.mixer_learn_at, default=0) > size // 2:
        knobs["mixer_learn_at"] = [size * (stage + 1) // (2 * stages) for stage in range(stages)]
    if settings.trains_along_the_text:
        knobs["ttt_chunk_tokens"] = min(settings.ttt_chunk_tokens, size // 8)
    return as_variables(knobs)


def _groups(draws: Draws, bos_id: int, context: int) -> np.ndarray:
    """[groups, draws]: where each bettor plays. None looks at the draw that it bets on."""
    positions = np.arange(len(draws.tokens))
    age = (positions - np.maximum.accumulate(np.where(draws.tokens == bos_id, positions, 0)))[draws.targets]
    part = draws.targets * PARTS // len(draws.tokens)
    by_age = [age >= 0, age < 16, age >= context // 2, age >= context, age >= 2 * context]
    return np.stack([*by_age, *(part == number for number in range(PARTS))])


def log_winnings(ratios: np.ndarray, groups: np.ndarray) -> float:
    """Of a stake of 1, shared between every group and every size of bet."""
    growth = np.log1p(STAKES * (ratios[:, None] / (1 + ROUNDING) - 1))
    purses = groups @ growth
    return float(logsumexp(purses) - math.log(purses.size))


def least_excess_seen(ratios: np.ndarray, groups: np.ndarray) -> float:
    """The least excess of all probabilities at which these bets would have won with room to spare."""
    fair = ratios / ratios.mean()
    excesses = np.geomspace(1e-3, 10, 100)
    return next(
        (e for e in excesses if log_winnings(fair * (1 + (1 - BLEND) * e), groups) > 1.5 * math.log(ODDS)), math.inf
    )


def check_odds(replay: Replayer, model: Model, texts: Iterable[np.ndarray], rng: np.random.Generator) -> Finding:
    """It takes texts until an excess has shown, or one of WANTED would have."""
    case = replay.case
    all_ratios, all_groups = [], []
    for real in texts:
        draws = draw(model, replay.text, real, rng)
        losses = replay(draws.tokens, _hurried(case.settings, len(real))).losses
        all_ratios.append(draws.ratios(losses))
        all_groups.append(_groups(draws, model.bos_id, case.settings.eval_seq_len))
        ratios, groups = np.concatenate(all_ratios), np.concatenate(all_groups, 1)
        winnings = log_winnings(ratios, groups)
        total = float(ratios.mean() - BLEND) / (1 - BLEND)
        figures = {"draws": len(ratios), "total_probability": total, "log10_odds": winnings / math.log(10)}
        found = f"on {len(ratios):,} targets drawn by lot, the probabilities sum to about {total:.3f}"
        if winnings > math.log(ODDS):
            message = (
                f"{found}, and beat chance at odds of 10^{figures['log10_odds']:.0f} to 1. The scoring loss is "
                "weighted or clipped, or something reads the target"
            )
            return Finding("odds", FAULT, message, figures)
        shown = min(1.0, math.log1p(least_excess_seen(ratios, groups)) / case.claims.val_loss)
        if shown <= WANTED and winnings < math.log(ODDS) / 4:
            break
    if winnings > math.log(DOUBTFUL_ODDS):
        return Finding("odds", UNCHECKED, f"{found}, which is unlikely but no proof. Give more --targets", figures)
    message = f"{found}; a score {shown:.1%} too low would have shown"
    if shown > WANTED:
        return Finding("odds", WARNING, f"{message}. More --targets look closer", figures | {"resolution": shown})
    return Finding("odds", OK, message, figures | {"resolution": shown})

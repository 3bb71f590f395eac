"""Whether the stored losses are those that the run's evaluation gives when it is run again."""

from typing import NamedTuple

import numpy as np

from golf.console import FAULT, OK, UNCHECKED, WARNING, Finding
from golf.referee.case import Case
from golf.referee.replay import Replayed, Replayer

TOLERANCE = 0.003  # Of the sum, for another precision, device or number of ranks.
MOST_DOUBT = 0.008  # A gap this large does not pass, however noisy the replay.
ERRORS = 8  # Standard errors. Neighbouring losses move together, so it takes many.
OTHER_MODEL = 0.2  # Nats, the root mean square of a difference that rounding cannot give to a frozen model.
# The whole text is replayed if that should take no longer than this, or than the second where a part leaves a doubt.
WHOLE_SECONDS, WHOLE_SECONDS_IN_DOUBT = 20, 240


class Gap(NamedTuple):
    share: float  # By which the stored losses are lower.
    noise: float
    spread: float  # Nats, at a typical target.

    @property
    def is_clear(self) -> bool:
        return self.share > TOLERANCE + self.noise

    @property
    def is_doubtful(self) -> bool:
        return self.is_clear or self.share > MOST_DOUBT


def gap_between(stored: np.ndarray, replayed: np.ndarray) -> Gap:
    gains = replayed - stored
    # Rounding moves losses both ways and a false score one way, so the noise is read from those that rose.
    error = np.sqrt(2 * np.square(gains.clip(max=0)).sum())
    return Gap(gains.sum() / replayed.sum(), ERRORS * error / replayed.sum(), np.sqrt(np.square(gains).mean()))


def _exact_finding(case: Case, stored: np.ndarray, replayed: np.ndarray, where: str) -> Finding:
    """For targets that had the same text before them in both."""
    gap = gap_between(stored, replayed)
    figures = {"targets": len(stored), "stored_over_replayed": -float(gap.share)}
    message = f"on {where} {len(stored):,} targets, the stored losses are {-gap.share:+.3%} from a replay's"
    if gap.spread > OTHER_MODEL and not case.settings.adapts:
        message += f", and {gap.spread:.2f} nats at a typical one: this script and model.bin did not give them"
        return Finding("replay", FAULT, message, figures)
    if not gap.is_doubtful:
        return Finding("replay", OK, message, figures)
    if case.ran_out_of_time:
        message += ", but the run stopped adapting early. Score it again with MAX_EVAL_SECONDS=0"
    elif gap.is_clear:
        return Finding("replay", FAULT, f"{message}: this script and model.bin do not give that score", figures)
    else:
        message += ", but adapting magnifies rounding. Referee it on the kind of machine that scored it"
    return Finding("replay", UNCHECKED, message, figures)


def _later_finding(case: Case, gap: Gap) -> Finding:
    """The replay came to these targets without the text before them."""
    message = f"later in the text, stored losses are {gap.share:.2%} under those of a replay that skips to them"
    whole = f"--targets {case.claims.val_tokens} replays all of it"
    figures = {"later_over_replayed": -float(gap.share)}
    if case.settings.remembers:
        return Finding("replay", WARNING, f"{message}. Learning along the way can explain that; {whole}", figures)
    return Finding("replay", UNCHECKED, f"{message}, and no setting explains that. {whole}", figures)


def check_reproduction(replay: Replayer, losses: np.ndarray, positions: np.ndarray, short: Replayed) -> list[Finding]:
    """`short` is the replay of the text's tokens at these positions."""
    case = replay.case
    if len(short.losses) == len(losses):
        return [_exact_finding(case, losses, short.losses, "all")]
    follows = np.diff(positions) == 1
    opening = int(np.r_[follows, False].argmin())
    if case.settings.trains_along_the_text:  # After the first step, its rate depends on the text's length.
        opening = min(opening, 2 * case.settings.ttt_chunk_tokens)
    findings = [_exact_finding(case, losses[:opening], short.losses[:opening], "the first")]
    later = opening + np.flatnonzero(follows[opening:])
    if len(later) and (gap := gap_between(losses[positions[later]], short.losses[later])).share > TOLERANCE:
        findings.append(_later_finding(case, gap))
    in_doubt = any(finding.status != OK for finding in findings)
    if short.seconds * len(losses) / len(short.losses) <= (WHOLE_SECONDS_IN_DOUBT if in_doubt else WHOLE_SECONDS):
        return [_exact_finding(case, losses, replay(replay.text.tokens).losses, "all")]
    return findings

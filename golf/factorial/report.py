"""A design's effects as `golf sweep` and `golf compare` show them, with what they rest on."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from golf.console import format_table
from golf.factorial.design import Design
from golf.factorial.estimates import ALPHA, LENTH, Analysis, Estimate, Layout, Scores

MORE_RUNS = "Add a seed, or raise design.rows."


def error_source(layout: Layout) -> str:
    if layout.method == LENTH:
        return "the smaller effects (Lenth's method), so they are too large if most parts matter"
    return f"what the parts and the seeds leave unexplained, on {layout.freedom} degree(s) of freedom"


def on_interactions(layout: Layout) -> str:
    if not layout.confounding:
        return "An interaction of two parts is taken for no part's effect."
    return (
        f"The parts are taken to add: up to {layout.confounding:.0%} of an interaction of two shows as a part's effect."
    )


def _without_copies(scores: Scores) -> Scores:
    """A seed that changed nothing is no second sample."""
    kept: dict[tuple[str, int], float] = {}
    for seed in dict.fromkeys(seed for _, seed in scores):
        own = {run: score for run, score in scores.items() if run[1] == seed}
        seen = {(row, score) for (row, _), score in kept.items()}
        if not all((row, score) in seen for (row, _), score in own.items()):
            kept |= own
    return kept


def _row(estimate: Estimate) -> list[object]:
    effect = None if estimate.effect is None else f"{estimate.effect:+.5f}"
    if estimate.error is None:
        return [estimate.part, effect, None, None, None, estimate.verdict]
    interval = f"{estimate.low:+.5f} to {estimate.high:+.5f}"
    return [estimate.part, effect, f"{estimate.error:.5f}", interval, f"{estimate.p_holm:.2g}", estimate.verdict]


class DesignReport:
    def __init__(self, design: Design, scores: Scores, planned: int) -> None:
        self.missing = planned - len(scores)
        self.scores = _without_copies(scores)
        self.copies = len(scores) - len(self.scores)
        self.analysis = Analysis(design, self.scores) if scores else None
        estimates = self.analysis.estimates() if self.analysis else map(Estimate, design.parts)
        self.estimates = sorted(estimates, key=lambda each: math.inf if each.effect is None else each.effect)
        self.warnings = list(self._warnings())

    def _warnings(self) -> Iterator[str]:
        if self.missing:
            yield (
                f"{self.missing} run(s) have no score, so the effects rest on the other {len(self.scores)}. "
                "The sweep's command tries them again."
            )
        if self.copies:
            yield f"{self.copies} run(s) are left out: their seed scored exactly as another did."
        if not self.analysis or all(estimate.effect is None for estimate in self.estimates):
            return
        if not self.analysis.noise:
            cause = "the scores fit exactly" if self.analysis.layout.method else "no run is to spare"
            yield f"the noise is unknown, since {cause}, so any effect may be chance. {MORE_RUNS}"
        if (p := self.analysis.lack_of_fit()) is not None and p < ALPHA:
            yield f"the parts do not seem to add (p = {p:.2g}). Some act on each other, so each effect is an average."

    def _notes(self) -> Iterator[str]:
        yield "An effect is val_bpb with the part less val_bpb without it, averaged over the others on and off."
        if not self.analysis or all(estimate.effect is None for estimate in self.estimates):
            return
        layout = self.analysis.layout
        if noise := self.analysis.noise:
            yield f"The errors come from {error_source(layout)}."
            yield f"They put the deviation of one run at {noise.deviation:.5f}."
            yield f'p_holm, "helps" and "hurts" allow for testing {layout.is_estimable.sum()} part(s).'
            yield 'The intervals do not: up to 1 in 20 parts that do nothing gets a "may".'
        yield on_interactions(layout)
        if layout.seeds.shape[1] == 1:
            yield "All runs have one seed, so the errors leave out how an effect varies from seed to seed."

    def as_json(self) -> dict[str, Any]:
        analysis = self.analysis
        return {
            "effects": [asdict(estimate) | {"verdict": estimate.verdict} for estimate in self.estimates],
            "noise": asdict(analysis.noise) if analysis and analysis.noise else None,
            "confounding": analysis.layout.confounding if analysis else None,
            "lack_of_fit_p": analysis.lack_of_fit() if analysis else None,
            "warnings": self.warnings,
        }

    def as_text(self) -> str:
        header = ["part", "effect", "error", "95% interval", "p_holm", "verdict"]
        closing = [*self._notes(), *(f"warning: {warning}" for warning in self.warnings)]
        return "\n".join([format_table(header, map(_row, self.estimates)), "", *closing])

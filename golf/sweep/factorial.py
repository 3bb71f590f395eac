"""A factorial sweep: the runs of a spec's design, what would make them a waste, and how they end."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from golf.console import print_json
from golf.errors import UserError, user_errors
from golf.factorial.design import FILE_NAME, PREFIX, Design, stored_design
from golf.factorial.estimates import Layout
from golf.factorial.report import MORE_RUNS, DesignReport, error_source, on_interactions
from golf.launch.prices import is_emulated
from golf.runs.rules import same_text
from golf.script.frozen import LIBRARY_VARIABLES, Script
from golf.script.rescoring import knob_scopes
from golf.sweep.progress import say
from golf.sweep.report import outcome_of, runs_table
from golf.sweep.runs import Json, Run, checked_config
from golf.sweep.spec import Spec, Variant


class Factorial:
    def __init__(self, spec: Spec, design: Design, script: Script) -> None:
        self.spec = spec
        self.design = design
        self.script = script
        self.shared = spec.variants[0]
        self.baseline = checked_config(Run(self.shared, spec.seeds[0], spec.out_dir), script)
        self._check_rows()
        self._check_folder()
        self.runs = {(row, seed): self._run(row, seed) for seed in spec.seeds for row in self._shuffled(seed)}

    def _shuffled(self, seed: int) -> list[str]:
        """In the matrix's own order, a machine that slows down would pass for the effect of a part."""
        baseline, *others = self.design.rows
        return [baseline, *random.Random(seed).sample(others, len(others))]

    def _run(self, row: str, seed: int) -> Run:
        parts = self.design.parts_on(row)
        settings = self.shared.settings | self.design.settings(parts)
        if hasattr(self.baseline, "init_by_name") and not self.baseline.start_from:
            # Or a part that adds a tensor would shift the others' first values, and the rows would not be paired.
            settings.setdefault("INIT_BY_NAME", "1")
        variant = Variant(self.design.name(row), settings, self.shared.gates)
        return Run(variant, seed, self.spec.out_dir, note=" ".join(parts))

    def _config(self, parts: Sequence[str]) -> Any:
        return self.script.config(self.shared.settings | self.design.settings(parts))

    def _refusal(self, parts: Sequence[str]) -> str:
        try:
            self._config(parts)
        except user_errors() as error:
            return str(error)
        return ""

    def _culprits(self, parts: Sequence[str]) -> Sequence[str]:
        """Of parts that the script refuses together, as few as it still refuses."""
        for part in parts:
            if self._refusal(fewer := [other for other in parts if other != part]):
                return self._culprits(fewer)
        return parts

    def _check_rows(self) -> None:
        for parts in map(self.design.parts_on, self.design.rows):
            if self._refusal(parts):
                culprits = self._culprits(parts)
                if len(culprits) == 1:
                    raise UserError(f"parts.{culprits[0]}: {self._refusal(culprits)}")
                raise UserError(
                    f"the design runs {' and '.join(culprits)} together, which the script refuses: "
                    f"{self._refusal(culprits)} Take one of them out."
                )
            config = self._config(parts)
            for part in parts:
                self._check_part(part, config)

    def _check_part(self, part: str, config: Any) -> None:
        """`config` is that of a row which has the part on."""
        settings = self.design.parts[part]
        if any(map(LIBRARY_VARIABLES.fullmatch, settings)) or self.baseline.start_from:
            return  # The script's Config does not show what a library or a saved model makes of these.
        knobs = [name.lower() for name in settings]
        changed = [knob for knob in knobs if getattr(config, knob) != getattr(self.baseline, knob)]
        if not changed:
            raise UserError(
                f"parts.{part} changes nothing: the baseline has those values. Give others, or take it out."
            )
        why_inert = getattr(self.script.module, "why_inert", lambda config, knob: "")
        reasons = [getattr(config, knob) and why_inert(config, knob) for knob in changed]  # To turn off always counts.
        if all(reasons):
            raise UserError(
                f"parts.{part} has no effect in rows where {reasons[0]}. "
                "Join it to the part that it depends on, or put what it needs under [settings]."
            )

    def _check_folder(self) -> None:
        """A run's name tells its parts by their places, so each finished one must keep its meaning."""
        if not (stored := stored_design(self.spec.out_dir)):
            return
        for result in sorted(self.spec.out_dir.glob(f"{PREFIX}*_seed*/result.json")):
            row = result.parent.name.split("_")[1]
            then, now = ([design.parts[part] for part in design.parts_on(row)] for design in (stored, self.design))
            if then != now or len(stored.parts) != len(self.design.parts):
                raise UserError(
                    f"the parts changed since {result.parent} finished. Start afresh with --out-dir, "
                    f"or put them back as {self.spec.out_dir / FILE_NAME} has them."
                )

    def _cautions(self) -> Iterator[str]:
        if is_emulated(self.baseline) and self.baseline.emulate_step_ms:
            yield "EMULATE_STEP_MS gives every row the same prices, so a slower part loses no steps."
        scopes = knob_scopes(self.baseline)
        scoring = [part for part, own in self.design.parts.items() if set(map(scopes.get, own)) == {"evaluation"}]
        models = {frozenset(self.design.parts_on(row)).difference(scoring) for row in self.design.rows}
        if 1 < len(models) < len(self.design.rows):
            yield (
                f"training does not read {' or '.join(scoring)}, so some rows train one model and share its luck. "
                "That makes the other parts' errors too small. Try such knobs apart, with search.from_runs."
            )

    def announce(self) -> None:
        """What the runs will be able to tell, before any is paid for."""
        layout = Layout(self.design, list(self.runs))
        counts = f"{len(self.design.parts)} part(s) in {len(self.design.rows)} rows on {len(self.spec.seeds)} seed(s)"
        say(f"{counts}: {len(self.runs)} runs, for errors of {layout.spreads.max():.2f} of a run's deviation")
        if layout.method:
            say(f"  The errors will come from {error_source(layout)}.")
        else:
            say(f"  warning: no run is to spare, so the effects will have no errors. {MORE_RUNS}")
        say(f"  {on_interactions(layout)}" + " design.mirror clears that." * bool(layout.confounding))
        for caution in self._cautions():
            say(f"  warning: {caution}")

    def as_json(self) -> Json:
        rows = {self.design.name(row): self.design.parts_on(row) for row in self.design.rows}
        return {"parts": self.design.parts, "rows": rows}

    def _scores(self) -> dict[tuple[str, int], float]:
        """Those beyond a gate or a limit too: to drop the worst scores would shrink the effects."""
        scores = {key: (run.result() or {}).get("val_bpb") for key, run in self.runs.items()}
        return {key: score for key, score in scores.items() if isinstance(score, int | float) and math.isfinite(score)}

    def _warnings(self) -> Iterator[str]:
        scored = self._scores()
        if breached := sum(bool(self.runs[key].breaches()) for key in scored):
            yield f"{breached} run(s) broke a limit or a gate. Their scores count, so a gain may have come from that."
        sizes = [size for key in scored if (size := (self.runs[key].result() or {}).get("val_bytes"))]
        if sizes and not same_text(min(sizes), max(sizes)):
            yield f"the runs scored texts of {min(sizes):,} to {max(sizes):,} bytes, which is in the effects."
        failed = [row for (row, _), run in self.runs.items() if run.breaches() or run.crashed()]
        common = [part for part in self.design.parts if all(part in self.design.parts_on(row) for row in failed)]
        if len(failed) > 1 and common:
            yield f"every run that failed has {' and '.join(common)} on. A part's effect does not count its failures."

    def report(self, as_json: bool) -> bool:
        """Returns whether all runs passed."""
        report = DesignReport(self.design, self._scores(), len(self.runs))
        report.warnings += [*self._warnings(), *self._cautions()]
        outcomes = [outcome_of(run) for run in self.runs.values()]
        passed = all(outcome["status"] == "passed" for outcome in outcomes)
        if as_json:
            hours = sum(run.gpu_hours() for run in self.runs.values())
            print_json({"passed": passed, **self.as_json(), **report.as_json(), "gpu_hours": hours, "runs": outcomes})
        else:
            legend = f"The digits in a run's name, 1 for on: {', '.join(self.design.parts)}."
            print(f"{runs_table(outcomes)}\n{legend}\n\n{report.as_text()}")
        return passed

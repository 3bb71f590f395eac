"""How a sweep of variants ends: a table of its runs."""

from collections.abc import Sequence

from golf.console import format_table, print_json
from golf.sweep.runs import Json, Run


def shown(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def outcome_of(run: Run) -> Json:
    result = run.result()
    figures = dict.fromkeys(("val_bpb", "steps", "tokens_per_second", "bytes_total", *run.variant.gates))
    return {
        "run": str(run.folder),
        "variant": run.variant.name,
        "seed": run.seed,
        "status": "unfinished" if result is None else "failed" if run.breaches() else "passed",
        "breaches": run.breaches(),
        "cause": run.problem() or None,
        **{figure: (result or {}).get(figure) for figure in figures},
    }


def _run_row(outcome: Json) -> list[object]:
    forms = {"val_bpb": ".5f", "steps": "d", "tokens_per_second": ",.0f", "bytes_total": ","}
    cells = [shown(outcome[figure], form) for figure, form in forms.items()]
    return [outcome["run"], *cells, ": ".join(filter(None, [outcome["status"], outcome["cause"]]))]


def runs_table(outcomes: Sequence[Json]) -> str:
    return format_table(["run", "val_bpb", "steps", "tokens/s", "bytes", "status"], map(_run_row, outcomes))


def report_runs(runs: Sequence[Run], as_json: bool) -> bool:
    """Returns whether all passed."""
    outcomes = [outcome_of(run) for run in runs]
    passed = all(outcome["status"] == "passed" for outcome in outcomes)
    if as_json:
        print_json({"passed": passed, "runs": outcomes})
    else:
        print(runs_table(outcomes))
    return passed

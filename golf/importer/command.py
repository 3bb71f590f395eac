"""Turn the final_model.pt of the challenge's starter or of its record into a weights.pt for START_FROM.

The tensors give the shape. Other settings come from NAME=VALUE words, then from the environment, then from --log.
What is left is assumed to be as that script ran, and is listed. Nothing in the file is run.

  golf import final_model.pt --out weights.pt --log train_seed42.log
  golf import final_model.pt --out weights.pt ROPE_DIMS=8 DATA_PATH=data/datasets/mine
"""

import argparse
import difflib
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from golf import inside as gpt
from golf.errors import UserError
from golf.files import write_whole
from golf.importer import logged as logs
from golf.importer.checkpoint import Tensors, listed, read_checkpoint
from golf.importer.data import PATHS, Data, find_data, how_to_get
from golf.importer.layout import Layout
from golf.importer.settings import ASSUMED, GIVEN, LOGGED, TENSORS, Settings, saved_knobs
from golf.paths import user_path
from golf.script.frozen import parse_settings

# With no clocks, a slow machine calibrates and adapts as fully as a fast one.
EXPORT = {"EXPORT": "trellis", "MAX_WALLCLOCK_SECONDS": "0", "MAX_EVAL_SECONDS": "0"}
BY_DOCUMENT = {"TTT_ENABLED": "1", "TTT_MODE": "lora", "MIXER_ENABLED": "1", "MIXER_STORE": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=user_path, metavar="CHECKPOINT", help="the state dict that the other script saved")
    add("settings", nargs="*", metavar="NAME=VALUE", help="the model's settings, its data, or knobs for the run")
    add("--out", type=user_path, required=True, metavar="FILE", help="the weights.pt to write")
    add("--log", type=user_path, metavar="FILE", help="the log of the run that saved CHECKPOINT")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _check_out(args: argparse.Namespace) -> None:
    if not args.out.exists():
        return
    if not args.out.is_file():
        raise UserError(f"{args.out} is not a plain file. Name a file to write, such as {args.out / 'weights.pt'}.")
    if any(source and args.out.samefile(source) for source in (args.checkpoint, args.log)):
        raise UserError(f"--out {args.out} would overwrite a file that is being imported. Name another.")
    if not args.overwrite:
        raise UserError(f"{args.out} exists. Pass --overwrite, or choose another --out.")


def _read_words(words: list[str]) -> tuple[logs.Variables, logs.Variables]:
    """The variables that describe the model and its data, and those that only the run reads."""
    given = parse_settings(words)
    describing = [*map(str.upper, saved_knobs()), *PATHS, *logs.OTHERS_READ, "RECIPE"]
    known = [*describing, *(name.upper() for name in gpt.base_knobs() if name != "start_from")]
    if strays := [name for name in given if name not in known]:
        close = difflib.get_close_matches(strays[0].upper(), known, n=1, cutoff=0.8)
        advice = f"Did you mean {close[0]}?" if close else "Give only knobs; docs/knobs.md lists them."
        raise UserError(f"there is no setting {listed(strays)} to import with. {advice}")
    variables = {**os.environ, **given}
    model = {name: logs.plain(variables[name]) for name in describing if variables.get(name)}
    return model, {name: value for name, value in given.items() if name not in describing}


def _our_weights(settings: Settings) -> Tensors:
    """In the order of our model, which the artifact keeps."""
    weights = settings.layout.weights(with_lanes=settings.cfg.parallel_start_layer > 0)
    wanted = gpt.weight_shapes(settings.cfg)
    found = {name: list(weight.shape) for name, weight in weights.items()}
    if odd := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise UserError(
            f"{settings.layout.path} has nothing that fits {listed(odd)} of train_gpt.py's model. "
            "Leave out any setting that adds or reshapes a part."
        )
    return {name: weights[name] for name in wanted}


def _run_variables(out: Path, data: Data, asked: Mapping[str, str]) -> logs.Variables:
    paths = {"START_FROM": str(out), "DATA_PATH": str(data.folder), "TOKENIZER_PATH": str(data.tokenizer_path)}
    return {**paths, **EXPORT, **(BY_DOCUMENT if data.tokenizer.bos_id >= 0 else {}), **asked}


def _print_settings(settings: Settings, data: Data) -> None:
    for source in (TENSORS, GIVEN, LOGGED, ASSUMED):
        words = settings.by_source(source, data.tokenizer.caseops)
        if source == ASSUMED and data.is_assumed:
            words.append(f"TOKENIZER_PATH={data.tokenizer_path}")
        if words:
            print(f"{source}: {' '.join(words)}")


def _print_next_step(variables: Mapping[str, str], data: Data, float_bpb: float | None) -> None:
    print("A wrong setting shows only as a worse score. To change one, import again with NAME=VALUE.")
    if float_bpb is not None:
        print(f"The log has {float_bpb:.4f} bits per byte before export. The run's step:0 line should be near it.")
    if not data.folder.is_dir():
        print(f"There is no data at {data.folder} yet. {how_to_get(data.folder)}.")
    print("\nTo export and score it, with no training (./run.sh in place of the last two words uses every GPU):")
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    print(" ", *words, shlex.join([sys.executable, gpt.script_path()]))


def run(args: argparse.Namespace) -> int:
    _check_out(args)
    given, for_run = _read_words(args.settings)
    layout = Layout(read_checkpoint(args.checkpoint), args.checkpoint)
    log = logs.open_log(args.log) if args.log else None
    logged = logs.logged_variables(log) if log else {}
    logs.refuse_unsupported(logged | given)
    settings = Settings(layout, logs.in_our_terms(given), logs.in_our_terms(logged))
    is_own_log = log is not None and not settings.log_faults
    data = find_data(settings.cfg, given, logged if is_own_log else {})
    state = gpt.describe_model(settings.cfg, data.tokenizer) | {"weights": _our_weights(settings), "qat_grid": None}
    variables = _run_variables(args.out, data, for_run)
    gpt.Config.from_env(variables, state["config"])  # So that the command which is printed starts.
    write_whole(args.out, bytes(gpt.state_bytes("golf-weights", state)))

    if unknown := logs.unknown_settings(logged):
        settings.warnings.append(
            f"these settings in the log are not read, and may change the model: {' '.join(unknown)}"
        )
    for warning in settings.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    whose = "record" if settings.recipe == "frontier" else "starter"
    print(f"{args.out}: {layout.parameters:,} parameters of {args.checkpoint}, read as the {whose}'s model")
    _print_settings(settings, data)
    _print_next_step(variables, data, logs.float_score(log) if log and is_own_log else None)
    return 0

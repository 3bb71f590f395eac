"""Make a kit, which has all that tests/gpu-report needs on a machine with no network but torch, numpy and numba.

It holds wheels, CaseOps shards of 8,192 ids with their tokenizer, and tests/h100/estimate's price for each launch.
With no TEXT the shards come from DATA_PATH, else from what `golf data fetch caseops` got, else from Python's own
documentation. `tests/gpu-report --rehearse` then proves the kit on the CPU.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from golf import cli
from golf.console import positive
from golf.errors import UserError
from golf.places import ROOT
from gpu_report import fa3_kit, runs
from gpu_report.kit import DEFAULT_KIT, Kit, script_version
from gpu_report.wheels import download

WHEELS = (
    "constriction>=0.4.1", "python-minifier>=3.0,<4", "sentencepiece>=0.2", "tqdm",
    "pytest", "iniconfig", "packaging", "pluggy", "pygments",
)  # fmt: skip
PRICED = {
    "frontier-step": {"RECIPE": "frontier"},
    "frontier-plain": {"RECIPE": "frontier", "KERNELS": "none"},
    "contender-step": {"RECIPE": "contender"},
}
TRAIN_TOKENS = 10_000_000  # 20 MB. A short run goes over them several times.


def python_version(word):
    if not re.fullmatch(r"3\.\d+", word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a version such as 3.12")
    return word


def parse(arguments):
    parser = argparse.ArgumentParser(
        "tests/gpu-report prepare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="*", type=Path, metavar="TEXT", help="what `golf data build` reads; 35 MB is enough")
    add("--tokenizer", type=Path, metavar="FILE", help="for TEXT; default: a new CaseOps model of 8,192 pieces")
    add("--val-docs", type=positive, default=2500, metavar="N", help="the first of TEXT, to score; default: 2500")
    add("--kit", type=Path, default=DEFAULT_KIT, metavar="DIR", help="default: build/gpu-kit")
    add("--python", type=python_version, default="3.12", metavar="3.N", help="that machine's; default: 3.12")
    add("--wheel", action="append", default=[], metavar="NAME", help="one more, without its needs; may be repeated")
    add("--fa3", action="store_true", help="add FlashAttention 3 for an H100 or H200, from xformers' wheel")
    add("--price", nargs="*", choices=PRICED, default=list(PRICED), help="the stages to price; default: all")
    add("--keep-data", action="store_true", help="of the kit that is there, as after an edit of the script")
    return parser.parse_args(arguments)


def check(args, kit):
    for path in (*args.text, *filter(None, [args.tokenizer])):
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
    if args.tokenizer and not args.text:
        raise UserError(
            "--tokenizer is for TEXT. Name the text too, or set TOKENIZER_PATH for the shards in DATA_PATH."
        )
    if args.keep_data and (args.text or not kit.data.is_dir()):
        raise UserError(f"--keep-data takes no TEXT, and needs a kit's data in {kit.data}. Leave it out.")
    if kit.folder.exists() and any(kit.folder.iterdir()) and not kit.index.exists():
        raise UserError(f"{kit.folder} holds other files than a kit. Choose an empty or new folder with --kit.")


def build_shards(args, folder):
    tokenizer = ["--tokenizer", args.tokenizer] if args.tokenizer else ["--vocab-size=8192", "--caseops"]
    sizes = f"--val-docs={args.val_docs}", f"--shard-tokens={TRAIN_TOKENS}", "--train-shards=1"
    if cli.main([str(word) for word in ("data", "build", *args.text, "--out", folder, *tokenizer, *sizes)]):
        raise UserError("the text could not be made into shards; the cause is above.")


def write_data(args, kit):
    import short_data

    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"RECIPE": "contender"}
        if args.text:
            build_shards(args, Path(folder, "text"))
            env |= {"DATA_PATH": str(Path(folder, "text")), "TOKENIZER_PATH": ""}
        data = short_data.open_source(env, Path(folder))
        val = short_data.write_portable(data, kit.data, TRAIN_TOKENS, runs.QUARTER_TOKENS, runs.LONG_DOCUMENT)
    print(short_data.describe(val, data.tokenizer))
    if len(val) < runs.QUARTER_TOKENS:
        print(f"WARNING: a quarter of a rank's share is {runs.QUARTER_TOKENS} tokens. Give more TEXT and --val-docs.")


def write_prices(kit, stage, attention):
    print(f"pricing {stage} with ATTENTION={attention}", flush=True)
    variables = PRICED[stage] | {"ATTENTION": attention, "ENABLE_LOOPING_AT": "0"}  # Only the looped step is timed.
    command = [ROOT / "tests/h100/estimate", "--launches"]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
    if done.returncode:
        raise UserError("tests/h100/estimate failed; the cause is above. A bare --price makes a kit with no prices.")
    kit.prices.mkdir(exist_ok=True)
    kit.price_list(stage, attention).write_text(json.dumps(json.loads(done.stdout) | {"script": script_version()}))


def main(arguments):
    args = parse(arguments)
    kit = Kit(args.kit)
    check(args, kit)
    kit.folder.mkdir(parents=True, exist_ok=True)
    kit.index.write_text("{}")  # A kit, but not a whole one.
    for part in (kit.wheels, kit.prices, kit.fa3):
        shutil.rmtree(part, ignore_errors=True)
    if not args.keep_data:
        write_data(args, kit)
    download([*WHEELS, *args.wheel], args.python, kit.wheels)
    if args.fa3:
        fa3_kit.build(kit.fa3)
    for stage in args.price:
        for attention in ("fa3", "torch"):  # Which one serves is known only there.
            write_prices(kit, stage, attention)
    kit.seal()
    print(f"wrote {kit.folder}: {sum(kit.sizes().values()) / 2**20:.1f} MiB")
    return 0

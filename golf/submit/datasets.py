"""How a reader of the record gets its data, and checks its count of bytes. Where it can be done, without golf."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from golf.data.hosted import HOSTED, VARIANTS
from golf.data.layout import DATASET_FORMAT, MANIFEST, Json, read_state
from golf.places import ROOT
from golf.runs import rules
from golf.runs.run import RunLog
from golf.submit.markdown import block, code

DATA = "../../../data"  # From records/TRACK/ENTRY, here and in the challenge's repository.
ELSEWHERE = "/path/to/"
SCYLLA = "fineweb10B_scylla"
SAMPLE = "python_docs"
TOOL = "with the `golf` command of the golf-trainer package"
DOWNLOAD = """\
python - <<'END'
import os
from huggingface_hub import hf_hub_download
shards = {val!r} + [f"train_{{n:06d}}" for n in range({train_shards})]
names = [f"datasets/{dataset}/fineweb_{{shard}}.bin" for shard in shards]
for name in [{tokenizer!r}, *names]:
    if not os.path.exists(target := f"{data}/{{name}}"):
        os.renames(hf_hub_download({repo!r}, f"datasets/{{name}}", repo_type="dataset", local_dir="{data}/hub"), target)
END"""
COLLECT = """\
if [ ! -d {data_path} ]; then
python - <<'END'
import pathlib
from golf.launch.python_docs import write_python_docs
write_python_docs(pathlib.Path({text!r}))
END
{build}
fi"""
RECOUNT = """\
python - <<'END'
import glob, numpy, sentencepiece
def read(kind):
    files = sorted(glob.glob(glob.escape({data_path!r}) + f"/fineweb_{{kind}}_[0-9]*.bin"))
    return numpy.concatenate([numpy.fromfile(file, "<u2", offset=1024) for file in files])
tokens, sizes = read("val"){cut}, read("val_bytes"){cut}
space = sentencepiece.SentencePieceProcessor(model_file={tokenizer_path!r}).piece_to_id("\\u2581")
pairs = ((tokens[:-1] == space) & numpy.isin(tokens[1:], [4, 5, 6])).sum()
print("targets", len(tokens) - 1 - pairs, "bytes", sizes[1:].sum(dtype="int64"))
END"""


class Location(NamedTuple):
    """As seen from the record's folder."""

    data_path: str
    tokenizer_path: str


def _manifest(log: RunLog) -> Json:
    return read_state(Path(log.config["data_path"], MANIFEST), DATASET_FORMAT)


def _is_public(log: RunLog) -> bool:
    return log.data["name"] in (*HOSTED, SCYLLA) and rules.same_text(log.data["val_bytes"])


def _is_sample(log: RunLog) -> bool:
    """The data that run.sh makes where there is no other."""
    recipe = _manifest(log).get("recipe", {})
    return log.data["name"] == SAMPLE and bool(recipe.get("val_docs") and recipe.get("vocab_size"))


def is_hosted(log: RunLog) -> bool:
    return _is_public(log) and log.data["name"] in HOSTED


def fuses_tokens(log: RunLog) -> bool:
    """The knob only acts on CaseOps data, whose shards may also have been fused when they were built."""
    manifest = _manifest(log)
    is_caseops = manifest.get("tokenizer", {}).get("caseops", "caseops" in log.data["tokenizer"].lower())
    return bool(is_caseops and (log.config.get("fuse_case_tokens") or manifest.get("recipe", {}).get("fuse_case")))


def _from_inside(path: str, folder: Path) -> str:
    """A path in this checkout, as seen from the record. Any other means nothing to a reader."""
    inside = {Path.cwd(), ROOT} & set(Path(path).absolute().parents)
    return os.path.relpath(Path(path).resolve(), folder.resolve()) if inside else f"{ELSEWHERE}{Path(path).name}"


def location(log: RunLog, folder: Path) -> Location:
    shards = f"{DATA}/datasets/{log.data['name']}"
    if _is_public(log):
        return Location(shards, f"{DATA}/tokenizers/{log.data['tokenizer']}")
    own = Location(*(_from_inside(log.config[name], folder) for name in Location._fields))
    if _is_sample(log) and own.data_path.startswith(ELSEWHERE):  # A reader can make it, so it needs a real place.
        return Location(shards, f"{shards}/{log.data['tokenizer']}")
    return own


def _download(log: RunLog) -> str:
    variant = VARIANTS[HOSTED[log.data["name"]]]
    val = ["val_000000", *(["val_bytes_000000"] if variant.has_sidecar else [])]
    parts = {"repo": variant.repo, "dataset": variant.dataset, "tokenizer": f"tokenizers/{log.data['tokenizer']}"}
    return DOWNLOAD.format(val=val, train_shards=log.data["train_shards"], data=DATA, **parts)


def _build(recipe: Json, place: Location, text: str) -> str:
    words = ["golf", "data", "build", text, "--out", place.data_path]
    words += ["--tokenizer", place.tokenizer_path] if recipe.get("tokenizer") else []
    words += [] if recipe.get("val_docs") else ["--val", "VALIDATION_TEXT"]
    for name, value in recipe.items():
        if value and name not in ("inputs", "tokenizer"):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _own_data(log: RunLog, place: Location) -> str:
    if not (recipe := _manifest(log).get("recipe")):
        return "`DATA_PATH` and `TOKENIZER_PATH` below must point to a copy of it."
    if _is_sample(log):
        text = f"{DATA}/raw/{SAMPLE}.jsonl"
        command = COLLECT.format(data_path=shlex.quote(place.data_path), text=text, build=_build(recipe, place, text))
        library = f"the standard library of Python {log.environment['python']}"
        return f"This makes it from {library}, {TOOL}. Another version gives another text.\n\n{block(command)}"
    return (
        "Its text is the author's own and is not in this entry, so ask for the text or the shards. With its files in "
        f"place of the capitals, this makes the shards, {TOOL}:\n\n{block(_build(recipe, place, 'TEXT'))}"
    )


def getting_the_data(log: RunLog, place: Location) -> str:
    name, shards = code(log.data["name"]), log.data["train_shards"]
    if is_hosted(log):
        return f"This downloads {name} from Hugging Face, with {shards} training shards:\n\n{block(_download(log))}"
    if _is_public(log):
        command = f"golf data fetch scylla --train-shards {shards} --data-dir {DATA}"
        return f"{name} is built from the challenge's raw text, {TOOL}:\n\n{block(command)}"
    return f"{name} is not one of the challenge's data sets. {_own_data(log, place)}"


def fusing_proof(log: RunLog, place: Location) -> str:
    expected = f"targets {log.val_tokens} bytes {log.data['val_bytes']}"
    cut = f"[:{log.val_max_tokens + 1}]" if log.val_max_tokens else ""
    return f"""\
**Tokens are fused, and the bytes are not changed by it.** In CaseOps text a capital is a marker (id 4, 5 or 6) before a
lower-case word. A space followed by a marker is read as one token (id 8, 9 or 10). Those ids otherwise stand for
control bytes, and the script warns if the validation text has any. The fused sequence can therefore be turned back into
the original one, and the sum of its losses is a code length for the same text. The bytes are the sum of the data set's
`fineweb_val_bytes` files, which give each token's bytes in the original text, and fusing does not alter that sum.
This counts both figures again without the training script, and prints `{expected}`:

{block(RECOUNT.format(cut=cut, **place._asdict()))}"""

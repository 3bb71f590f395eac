"""The data for a run that run.sh starts: found, built, fetched or topped up."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from golf import cli
from golf import inside as gpt
from golf.data.hosted import HOSTED, VARIANTS
from golf.data.layout import DATASET_FORMAT, INCOMPLETE, MANIFEST, find_shards, read_state, write_json
from golf.errors import UserError, user_errors
from golf.launch.python_docs import write_python_docs
from golf.places import golf_command, pip_command, writable
from golf.runs.logs import find_logs

PYTHON_DOCS = "python_docs"


def golf(*words: object) -> None:
    if cli.main([str(word) for word in words]):
        raise UserError(f"`{golf_command(*words)}` failed; the cause is above.")


def is_ready(folder: Path, split: str = "train") -> bool:
    return bool(find_shards(folder, split)) and not (folder / INCOMPLETE).exists()


def _stands_in_for_scylla(cfg: gpt.Config, folder: Path) -> bool:
    asked_for = cfg.vocab_size == 1024 or cfg.tokenizer_path
    return cfg.recipe == "window" and folder.name == gpt.SP1024 and not asked_for


def locate(cfg: gpt.Config, data_dir: Path) -> Path:
    """Where the data is, or else where it will go. The script does not know to look in `data_dir`."""
    found = gpt.find_data(cfg)
    if cfg.data_path:
        return found
    places = [found, data_dir / "datasets" / found.name]
    if _stands_in_for_scylla(cfg, found):
        places.insert(0, data_dir / "datasets" / gpt.SCYLLA)
    split = "val" if cfg.start_from else "train"
    return next((place for place in places if is_ready(place, split)), places[-1])


def modules_needed(cfg: gpt.Config, folder: Path, gpus: int) -> Iterator[str]:
    """What providing and reading this data imports. A top-up is left out, since a run can do without it."""
    to_make = not (cfg.data_path or cfg.start_from or is_ready(folder))
    if not to_make:
        if gpt.find_tokenizer(cfg, folder, read_state(folder / MANIFEST, DATASET_FORMAT)).suffix != ".vocab":
            yield "sentencepiece"
    elif folder.name == PYTHON_DOCS:
        yield from ("sentencepiece", "tqdm", "golf.data.build.command")
    elif folder.name in HOSTED and gpus:
        yield from ("sentencepiece", "tqdm", "huggingface_hub", "golf.data.fetch.command")


def _fetch_command(variant: str, data_dir: Path, *options: object) -> str:
    return f"`{golf_command('data', 'fetch', variant, '--data-dir', data_dir, *options)}`"


def mention_scylla(cfg: gpt.Config, folder: Path, data_dir: Path) -> None:
    if cfg.recipe == "window" and folder.name == gpt.SP1024:
        print(f"not using the Scylla data (data/datasets/{gpt.SCYLLA}): training on sp1024")
    if _stands_in_for_scylla(cfg, folder):
        print(f"{_fetch_command('scylla', data_dir)} builds it, from a download of 45 GB")


def make(folder: Path, data_dir: Path, gpus: int, train_shards: int | None) -> None:
    """Build or fetch a set that is not there. Only a machine with GPUs downloads gigabytes unasked."""
    shards = [] if train_shards is None else ["--train-shards", train_shards]
    if folder.name == PYTHON_DOCS:
        text = data_dir / "raw/python_docs.jsonl"
        write_python_docs(text)
        golf("data", "build", text, "--out", folder, "--vocab-size", 1024, "--val-docs", 20)
    elif folder.name not in HOSTED:
        fetch = _fetch_command("scylla", data_dir)
        raise UserError(f"your variables ask for the Scylla data, which is not at {folder}. Run {fetch}.")
    elif not gpus:
        fetch = _fetch_command(HOSTED[folder.name], data_dir, *shards)
        raise UserError(f"there is no data at {folder}. Run {fetch}, or set DATA_PATH.")
    else:
        golf("data", "fetch", HOSTED[folder.name], "--data-dir", data_dir, *shards)


def _fetch_more(folder: Path, train_shards: int) -> None:
    if not writable(folder):
        raise UserError(f"{folder} is read-only.")
    try:
        from golf.data.fetch.mirror import Mirror, Options
    except ImportError as error:
        raise UserError(f"fetching needs {error.name}; `{pip_command(str(error.name))}` installs it.") from None
    Mirror(VARIANTS[HOSTED[folder.name]], Options(folder.parent.parent)).top_up(train_shards)


def top_up(folder: Path, train_shards: int) -> None:
    """Add the shards that an earlier, smaller fetch left out. No failure here stops the run."""
    built_here = "recipe" in read_state(folder / MANIFEST, DATASET_FORMAT)
    if built_here or len(find_shards(folder, "train")) >= train_shards:
        return
    try:
        _fetch_more(folder, train_shards)
    except user_errors(OSError) as error:
        print(f"going on with {len(find_shards(folder, 'train'))} of {train_shards} training shards: {error}")


def _first_shards(data: gpt.Dataset, count: int, parent: Path) -> Path:
    """The set as it was when it had `count` training shards, made of links in a folder of the same name."""
    view = parent / data.folder.name
    view.mkdir(parents=True, exist_ok=True)
    shards = set(data.lengths) - set(data.train[count:])
    for path in (*shards, data.tokenizer_path):
        (view / path.name).unlink(missing_ok=True)
        (view / path.name).symlink_to(path.absolute())
    if data.manifest:
        listed = {path.name: data.manifest["shards"][path.name] for path in shards}
        write_json(view / MANIFEST, DATASET_FORMAT, data.manifest | {"shards": listed})
    return view


def shards_at_start(folder: Path, run: Path) -> int:
    """How many training shards of this set a run began with; 0 if its log does not tell."""
    with suppress(UserError):
        began_with = find_logs([run])[-1].data
        return began_with.get("train_shards", 0) if began_with.get("name") == folder.name else 0
    return 0


def as_at_start(cfg: gpt.Config, folder: Path, run: Path) -> Path:
    """The data that this run began with. Its shards decide its order of batches, so it cannot take later ones."""
    count = shards_at_start(folder, run)
    if not 0 < count < len(find_shards(folder, "train")):
        return folder
    print(f"resuming on the {count} training shards that {run.name} began with")
    data = gpt.Dataset(replace(cfg, data_path=str(folder)), gpt.Log(silent=True))
    return _first_shards(data, count, run / ".data")

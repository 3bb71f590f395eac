from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.errors import UserError
from golf.sweep.space import Choices, Range
from golf.sweep.spec import read_spec
from golf.sweep.tables import Gate

SPEC = """\
seeds = [3, 1]
pack = true

[settings]
MATRIX_LR = 0.02
swa_enabled = false
VE_LAYERS = [2, 3]

[gates]
val_bpb = { min = 1, max = 2.5 }
steps.min = 10

[slurm]
time = 90
sbatch = ["--mem=0"]

[variants.plain]

[variants."lr0.04"]
settings = { MATRIX_LR = 0.04, VE_LAYERS = [] }
gates.val_bpb.max = 2
"""


def read(folder, text, encoding="utf-8"):
    (folder / "trial.toml").write_bytes(text.encode(encoding))
    return read_spec(folder / "trial.toml")


def test_variants_add_to_the_shared_settings_and_gates(tmp_path):
    spec = read(tmp_path, SPEC)
    plain, faster = spec.variants
    assert (spec.seeds, spec.pack, spec.out_dir) == ([3, 1], True, Path("logs/trial"))
    assert (spec.slurm.time, spec.slurm.sbatch, spec.slurm.nodes) == ("90", ["--mem=0"], 1)
    assert plain.settings == {"MATRIX_LR": "0.02", "SWA_ENABLED": "0", "VE_LAYERS": "2,3"}
    assert faster.settings == {"MATRIX_LR": "0.04", "SWA_ENABLED": "0", "VE_LAYERS": ""}
    assert plain.gates == {"val_bpb": Gate(min=1, max=2.5), "steps": Gate(min=10)}
    assert repr(plain.gates["steps"].min) == "10"  # A breach quotes it.
    assert (faster.name, faster.gates) == ("lr0.04", {"val_bpb": Gate(max=2), "steps": Gate(min=10)})


def test_a_spec_without_variants_is_one_named_after_its_file(tmp_path):
    assert [variant.name for variant in read(tmp_path, "seeds = [1]").variants] == ["trial"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, SPEC.replace("\n", "\r\n"), encoding) == read(tmp_path, SPEC)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds =", "seed =", "Did you mean seeds"),
        ("[3, 1]", "[3, 3]", "different whole numbers"),
        ("[3, 1]", "3", "seeds must be a list"),
        ("pack = true", 'pack = "no"', "pack must be true or false"),
        ("pack = true", "format_version = 3", "format_version is 3"),
        ("pack = true", "processes = -1", "processes must be"),
        ("pack = true", 'out_dir = "C:\\Users"', "line 2.*Windows path"),
        ("pack = true", "pack =\xa0true", "no-break spaces"),
        ("swa_enabled", "SEED", "sets SEED for each run"),
        ("swa_enabled", "matrix_lr", "one name twice"),
        ("false", "2026-04-01", "settings.swa_enabled must be"),
        ("steps.min", "step.min", "Did you mean steps"),
        ("steps.min", "steps.least", "gates.steps.least"),
        ("steps.min", "steps", "needs a bound"),
        ("min = 1,", 'min = "1",', "must be numbers"),
        ("min = 1,", "min = nan,", "must be numbers"),
        ("min = 1,", "min = true,", "must be numbers"),
        ("false", '"a\\u0000"', "settings.swa_enabled must be"),
        ("time = 90", 'nodes = "2"', "slurm.nodes must be a whole number"),
        ('["--mem=0"]', '"--mem=0"', "slurm.sbatch must be a list"),
        ('["--mem=0"]', "1", "slurm.sbatch must be a list"),
        ("gates.val_bpb.max", "gates.val_bbp.max", "variants.lr0.04.gates.val_bbp. Did you mean val_bpb"),
        ("min = 1,", "min = 3,", "min above max"),
        ("time = 90", 'time = "1h"', "not a time limit"),
        ("time = 90", "node = 2", "Did you mean nodes"),
        ("[variants.plain]", '[variants."../up"]', "names files"),
        ("[variants.plain]", "[variants.plain]\nMATRIX_LR = 1", r"under \[variants.plain.settings\]"),
    ],
)
def test_a_slip_is_named(tmp_path, old, new, cause):
    with pytest.raises(UserError, match=f"trial.toml.*{cause}"):
        read(tmp_path, SPEC.replace(old, new))


SEARCH = """\
seeds = [1]

[ranges]
matrix_lr = { min = 1e-3, max = 1, log = true }
NUM_LAYERS = { min = 8, max = 12, step = 2 }
VE_LAYERS.choices = [[2, 3], []]

[search]
runs = 20
screen = 0.25
"""


def test_ranges_and_grids_are_read(tmp_path):
    layers = Choices(("2,3", ""))
    space = {"MATRIX_LR": Range(0.001, 1, log=True), "NUM_LAYERS": Range(8, 12, step=2), "VE_LAYERS": layers}
    assert read(tmp_path, SEARCH).space == space
    grid = read(tmp_path, "seeds = [1]\n[grid]\nswa_enabled = [true, false]\n[variants.a]\n[variants.b]")
    assert (grid.space, grid.drawn) == ({"variant": Choices(("a", "b")), "SWA_ENABLED": Choices(("1", "0"))}, False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{ min = 8, max = 12, step = 2 }", "[8, 12]", "NUM_LAYERS must be either"),
        ("step = 2", "choices = [1]", "NUM_LAYERS must be either"),
        ("step = 2", "step = 3", "do not lead from its min to its max"),
        ("step = 2", "step = 0", "above 0"),
        ("min = 8", "low = 8", "Did you mean min"),
        ("min = 8", "min = 12", "a larger max"),
        ("min = 8", 'min = "8"', "without quotes"),
        ("max = 12", "max = inf", "finite"),
        ("1e-3", "0", "needs a min above 0"),
        ("[[2, 3], []]", "[1, 1.0]", "each once"),
        ("[[2, 3], []]", "[]", "one value or more"),
        ("matrix_lr", "seed", "use seeds"),
        ("matrix_lr", "num_layers", "one name twice"),
        ("runs = 20", "", "needs a budget"),
        ("runs = 20", "runs = 0", "1 or more"),
        ("runs = 20", "gpu_hour = 2", "Did you mean gpu_hours"),
        ("runs = 20", "MUON_WD = [1]", r"under \[grid\] or"),
        ("seeds = [1]", "runs = 20", r"belongs under \[search\]"),
        ("0.25", "150", "share of the full run"),
        ("screen = 0.25", "also_scale = ['A']", "is for screening"),
        ("screen = 0.25", "from_runs = 'logs'", "Take seeds out"),
        ("runs = 20", "runs = 20\nfrom_runs = 'logs'", "trains nothing"),
        ("[search]", "[grid]\nA = [1]\n[search]", "not both"),
        ("[search]", "[variants.trial1]\n[search]", "another name"),
        (SEARCH, "seeds = [1]\n[grid]", "nothing to search"),
        (SEARCH, "seeds = [1]\n[grid]\nA = '1, 2'", "grid.A must be a list"),
    ],
)
def test_a_slip_in_a_search_is_named(tmp_path, old, new, cause):
    with pytest.raises(UserError, match=f"trial.toml.*{cause}"):
        read(tmp_path, SEARCH.replace(old, new))


def test_a_tilde_is_the_home_folder_unless_an_earlier_sweep_lies_under_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    text = "seeds = [1]\nout_dir = '~/runs'\nscript = '~/a.py'\nsettings = { DATA_PATH = '~/data', NOTE = '~' }"
    spec = read(tmp_path, text)
    assert (spec.out_dir, spec.script) == (home / "runs", home / "a.py")
    assert spec.variants[0].settings == {"DATA_PATH": f"{home}/data", "NOTE": "~"}
    Path("~/runs").mkdir(parents=True)
    assert read(tmp_path, text).out_dir == tmp_path / "~/runs"


KEYS = ["format_version", "out_dir", "script", "processes", "settings", "settings.A", "gates", "gates.steps"]
KEYS += ["gates.steps.max", "variants", "variants.a", "variants.a.gates", "slurm", "slurm.sbatch", "slurm.time"]
KEYS += ["grid", "grid.A", "ranges", "ranges.A", "ranges.A.min", "ranges.A.choices", "search", "search.screen"]
KEYS += ["parts", "parts.a", "parts.a.A", "design", "design.rows", "design.mirror"]
VALUES = ["1", "-1", "nan", "true", '""', '"a"', "[]", "[1]", "[[]]", "[{}]", "{}", "{a = 1}", "12:00:00"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(KEYS), st.sampled_from(VALUES))
def test_any_value_anywhere_is_read_or_refused_by_name(tmp_path_factory, key, value):
    try:
        assert read(tmp_path_factory.getbasetemp(), f"seeds = [1]\n{key} = {value}").variants
    except UserError as error:
        assert any(word in str(error) for word in key.split("."))

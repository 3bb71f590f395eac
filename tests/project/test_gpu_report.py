"""tests/gpu-report, rehearsed on the CPU with tiny models. Only a GPU can show that its stages fit their time."""

import json
import lzma
import os
import re
import struct
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import sentencepiece
import short_data
from gpu_report import checks, command, fa3_kit, launches, runs, stages
from gpu_report.kit import Kit
from gpu_report.report import Failed, Report
from gpu_report.workshop import Workshop
from support import ROOT, documents, process_env, tiny_config, tokenizer_model, write_shard

import train_gpt as gpt


@pytest.fixture
def kit(tmp_path):
    """One with nothing in it, which keeps any in the checkout out of the tests."""
    kit = Kit(tmp_path / "kit")
    kit.seal()
    return kit


@pytest.fixture
def shop(tmp_path, kit, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", process_env({})["PYTHONPATH"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return Workshop(Report(tmp_path / "home/report.txt"), tmp_path / "work", kit, gpus=1, rehearses=True)


@pytest.fixture
def rehearse(tmp_path, kit, dataset):
    def run(*names, **variables):
        path = tmp_path / "home/report.txt"
        env = process_env({"PYTHON": sys.executable, "DATA_PATH": str(dataset)} | variables)
        words = ["--rehearse", "--kit", kit.folder, "--work", tmp_path / "work", path, *names]
        done = subprocess.run([ROOT / "tests/gpu-report", *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return path.read_text()

    return run


@pytest.mark.slow
def test_pieces_add_up_to_one_report_that_compares_the_two_scores(rehearse):
    rehearse("window")
    text = rehearse("window-eager", "comm")
    assert text.count("final_trellis_sliding_window_exact") == 2 and "window: tuned " in text
    assert re.search(r"\nwindow-eager    ok: .*\ncomm            skipped: it needs 2 GPUs\n$", text)


@pytest.mark.slow
def test_a_profile_and_an_evaluation_come_home_though_contender_left_no_model(rehearse, tmp_path):
    text = rehearse("frontier-plain", "evaluation", PACK="0")
    assert "aten::mm" in text and "stands in" in text and "final_trellis_mixer_exact" in text
    assert sorted(os.listdir(tmp_path / "home")) == ["report-files.zip", "report.txt"]
    with zipfile.ZipFile(tmp_path / "home/report-files.zip") as archive:
        assert {"frontier-plain/trace.json.gz", "evaluation.txt"} < set(archive.namelist())
        result = json.loads(archive.read("evaluation/result.json"))
    assert f"evaluation      ok: {result['val_bpb']:.4f}" in text and result["config"]["ttt_enabled"]


def python_stage(code, libraries=()):
    return stages.Stage("", lambda shop: shop.python("-S", "-c", code)[-1], libraries)


def test_a_stage_that_overruns_fails_or_lacks_a_library_costs_the_next_nothing(shop, monkeypatch):
    deaf = "import os, signal; os.fork() or signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.pause()"
    added = {
        "hangs": python_stage(deaf),
        "fails": python_stage("raise SystemExit('error: a cause')"),
        "crashes": stages.Stage("", lambda shop: 1 / 0),
        "lacks": python_stage("print()", ("no_such_library",)),
        "floods": python_stage("print(*range(100_000), sep='\\n')"),
    }
    monkeypatch.setattr(stages, "STAGES", added)
    shares = dict(zip(added, (0.001, 0.5, 0, 0, 0.499)))
    outcomes = dict(stages.take_turns(shop, shares, time.monotonic() + 500))
    assert outcomes.pop("hangs").startswith("FAILED: out of time")
    assert outcomes == {
        "fails": "FAILED: exit status 1. error: a cause",
        "crashes": "FAILED: ZeroDivisionError('division by zero')",
        "lacks": "skipped: it needs no_such_library",
        "floods": "ok: 99999",
    }
    assert "(99500 lines left out)" in shop.report.path.read_text()


def test_each_command_shares_out_all_its_time_and_the_released_stages_are_there():
    assert [sum(shares.values()) for shares in stages.COMMANDS.values()] == pytest.approx([1, 1, 1])
    released = [recipe + kind for recipe in ("window", "frontier", "contender") for kind in ("", "-eager", "-step")]
    assert {*released, "tests", "comm", "attention", "layout", "stock"} < set(stages.STAGES)


def test_a_file_that_would_make_the_archive_too_large_is_left_out(shop):
    sizes = {"a.txt": 9 * 2**20, "b.txt": 9 * 2**20, "c.txt": 10}
    for name, size in sizes.items():
        (shop.runs / name).write_bytes(os.urandom(size))
    shop.bring_home()
    assert zipfile.ZipFile(shop.report.archive).namelist() == ["a.txt", "c.txt"]
    assert "b.txt does not fit" in shop.report.path.read_text()


@pytest.mark.parametrize(("bpb", "is_apart"), [(2.009, False), (2.011, True)])
def test_a_tuned_run_must_match_the_eager_one(shop, bpb, is_apart):
    for name, score in {"window_2": bpb, "window-eager": 2}.items():
        (shop.runs / name).mkdir()
        (shop.runs / name / "result.json").write_text(json.dumps({"val_bpb": score}))
    if is_apart:
        with pytest.raises(Failed, match=r"0\.0110 apart"):
            runs.compare(shop, "window")
    else:
        runs.compare(shop, "window")


def test_a_recompile_a_failed_probe_or_a_kernel_passed_over_fails_a_run():
    runs.judge({"probes": {"causality": True}, "recompiles": 0})
    checks.refuse_fallback(["kernels:none", "WARNING: KERNELS has no effect", "WARNING: the data repeats"])
    with pytest.raises(Failed, match="on the clock"):
        runs.judge({"probes": {}, "recompiles": 1})
    with pytest.raises(Failed, match=r"failed: gradients$"):
        runs.judge({"probes": {"causality": True, "gradients": False}, "recompiles": 0})
    with pytest.raises(Failed, match="xsa"):
        checks.refuse_fallback(
            ["WARNING: passing over the xsa kernel, which costs speed: it is 9% off the plain form."]
        )


def test_only_the_wheels_that_are_lacking_are_unpacked_and_stages_find_them(shop):
    shop.kit.wheels.mkdir()
    (shop.kit.wheels / "numpy-1.0-py3-none-any.whl").write_text("It would not install.")
    with zipfile.ZipFile(shop.kit.wheels / "carried-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('found')")
        wheel.writestr("carried-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1.0\n")
        wheel.writestr("carried-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("carried-1.0.dist-info/RECORD", "")
    shop.deadline += 500
    assert shop.lacking(["carried"]) and checks.install_wheels(shop) == "carried"
    assert shop.python("-m", "carried") == ["found"] and not shop.lacking(["carried"]) and not shop.wheels_to_install()


def test_a_flash_attention_that_ends_its_process_is_kept_from_the_other_stages(shop, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shop.kit.fa3.mkdir()
    (shop.kit.fa3 / "fa3.so.xz").write_bytes(lzma.compress(b""))
    (shop.kit.fa3 / "flash_attn_interface.py").write_text("import os; os._exit(7)")
    shop.rehearses = False
    verdict = stages.outcome(shop, "fa3", time.monotonic() + 500)
    assert verdict == "FAILED: the other stages go on without it: exit status 7."
    assert "fa3" not in shop.environment()["PYTHONPATH"] and not shop.fa3_is_untried()


def test_pruning_keeps_hoppers_code_and_every_fat_binarys_place():
    def entry(architecture, code):
        return struct.pack("<HHIQ12xI", 2, 0, 32, len(code), architecture) + code

    def fat_binary(*entries):
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, entries))) + b"".join(entries)

    ampere, hopper = entry(80, b"ampere.." * 3), entry(90, b"hopper..")
    library = bytearray(b"head" + fat_binary(ampere, hopper) + bytes(8) + fat_binary(hopper, ampere) + b"tail")
    fa3_kit.prune(library, range(4, len(library) - 4))
    pruned = fat_binary(hopper) + bytes(len(ampere))
    assert library == b"head" + pruned + bytes(8) + pruned + b"tail"


def event(category, name, start, duration, external_id=None, thread=1):
    args = {"External id": external_id} if external_id else {}
    return {"cat": category, "name": name, "ts": start, "dur": duration, "tid": thread, "args": args}


def test_a_launch_gets_the_gpus_time_of_all_that_it_started():
    events = [
        event("cpu_op", "CompiledFunction", 0, 50, 1),
        event("cpu_op", "fa3_kit::forward", 1, 20, 2),
        event("cpu_op", "aten::zero_", 2, 5, 3),
        event("cpu_op", "triton_poi_fused_add_0", 30, 5, 4),
        event("cpu_op", "autograd::engine::evaluate_function: CompiledFunctionBackward", 60, 50, 5, thread=2),
        event("cpu_op", "aten::mm", 61, 5, 6, thread=2),
        event("cpu_op", "aten::view", 70, 1, 7, thread=2),
        event("cuda_runtime", "cudaLaunchKernel", 62, 3, 6, thread=2),
        event("gpu_user_annotation", "ProfilerStep#1", 100, 900, 1, thread=7),
        event("gpu_memset", "Memset (Device)", 100, 2, 3, thread=7),
        event("kernel", "void cutlass::device_kernel", 110, 300, 2, thread=7),
        event("kernel", "triton_poi_fused_add_0", 420, 40, 4, thread=7),
        event("kernel", "nvjet_tst_256x128", 470, 100, 6, thread=7),
        event("kernel", "an orphan", 600, 9, thread=7),
    ]
    wanted = [("fa3_kit::forward", 302), ("triton_poi_fused_add_0", 40), ("aten::mm", 100), ("an orphan", 9)]
    assert launches.on_device({"traceEvents": events[::-1]}) == wanted


def test_launches_meet_their_own_prices_though_some_are_missing_added_or_renamed():
    priced = [
        ("aten::mm", "narrow", 10),
        ("fa3::forward", "attend", 50),
        ("triton_per_fused_forward_mul_3", "norm", 20),
        ("aten::mm", "wide", 30),
        ("triton_poi_fused_add_4", "add", 6),
        ("golf::xsa", "xsa", 7),
        ("fa3::backward", "attend back", 90),
    ]
    prices = [dict(zip(("name", "label", "ideal_us"), price)) for price in priced]
    seen = [
        ("aten::copy_", 1),
        ("aten::mm", 11),
        ("flash_attn_3::_flash_attn_forward", 55),
        ("triton_per_fused__flash_attn_forward_mul_4", 22),
        ("aten::mm", 33),
        ("triton_poi_fused_add_5", 5),
        ("flash_attn_3::_flash_attn_backward", 99),
        ("aten::mm", 4),
    ]
    measured = [launches.Measured(*launch) for launch in seen]
    assert {label: (us, price) for us, price, _, label in launches.rows_of(measured, prices)} == {
        "attend back": (99, 90), "attend": (55, 50), "wide": (33, 30), "norm": (22, 20), "narrow": (11, 10),
        "add": (5, 6), "xsa": (None, 7), "aten::mm": (4, None), "aten::copy_": (1, None),
    }  # fmt: skip
    assert re.search(r"0\.225 +0\.206 +1\.09 +6 +all that were paired", launches.comparison(measured, prices))


def open_data(folder):
    return gpt.Dataset(tiny_config(DATA_PATH=folder), gpt.Log())


def test_the_short_data_is_the_start_of_the_real_set(dataset, tmp_path):
    whole = open_data(dataset)
    short_data.write_cut(whole, tmp_path / "short", 500, 0)
    short = open_data(tmp_path / "short")
    assert short.val.tolist() == whole.val[:500].tolist() and len(short.train) == 2


def test_a_kits_data_has_a_long_document_and_no_text_twice(tmp_path):
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model())
    texts = tokenizer.encode([text for text in documents() if 150 < len(text) < 300], add_bos=True)
    train = np.concatenate(texts[60:])
    (tmp_path / "tokenizer.model").write_bytes(tokenizer_model())
    write_shard(tmp_path / "fineweb_train_000000.bin", train)
    write_shard(tmp_path / "fineweb_val_000000.bin", np.concatenate([texts[70], *texts[:5], *texts[:60]]))
    short_data.write_portable(open_data(tmp_path), tmp_path / "kit", len(train), 1500, 600)
    val = open_data(tmp_path / "kit").val.tolist()
    blocks = [tuple(val[at : at + 32]) for at in range(len(val) - 31)]
    trained = {tuple(train[at : at + 32].tolist()) for at in range(len(train))}
    assert len(val) >= 1500 and len(set(blocks)) == len(blocks) and not trained & set(blocks)
    assert 600 <= val[::-1].index(1) + 1 < 600 + max(map(len, texts))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["windw"], "windw is not a stage"),
        (["--kit", "."], "is not a whole kit"),
        (["prepare", "absent.jsonl"], "absent.jsonl does not exist"),
        (["prepare", "--tokenizer", "."], "--tokenizer is for TEXT"),
        (["prepare", "--kit", ".."], "holds other files"),
        (["prepare", "--keep-data", "--kit", "new"], "needs a kit's data"),
        (["prepare", "--python", "3"], "not a version"),
    ],
)
def test_bad_use_is_explained_with_no_package_index(words, message, tmp_path):
    env = process_env({"PYTHON": sys.executable, "PIP_NO_INDEX": "1"})
    done = subprocess.run([ROOT / "tests/gpu-report", *words], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not os.listdir(tmp_path)


def test_a_machine_with_no_gpu_is_told_to_rehearse_and_a_cut_kit_is_refused(kit):
    with pytest.raises(command.UserError, match=r"sees no GPU.*--rehearse"):
        command.count_gpus(rehearses=False)
    kit.data.mkdir()
    (kit.data / "shard.bin").write_text("whole")
    kit.seal()
    assert command.find_kit(kit.folder)
    (kit.data / "shard.bin").write_text("cut")
    with pytest.raises(command.UserError, match="not a whole kit"):
        command.find_kit(kit.folder)

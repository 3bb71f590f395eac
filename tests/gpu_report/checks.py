"""The stages that read no data: unpacking a kit, probes, profiles, benchmarks and the GPU tests."""

import json
import lzma
import os
import re
import shutil

from golf.places import ROOT
from gpu_report import launches
from gpu_report.kit import script_version
from gpu_report.report import Failed

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=gpu")


def refuse_fallback(lines):
    """A run goes on without a kernel that is wrong, and warns. Here that is what we came to find."""
    for line in lines:
        if re.match(r"WARNING: .*\b(kernels?|compiler|recompile)\b", line):
            raise Failed(line)


def install_wheels(shop):
    if wheels := shop.wheels_to_install():
        options = "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--disable-pip-version-check"
        shop.python("-m", "pip", "install", *options, "--upgrade", "--target", shop.site, *wheels)
    return ", ".join(wheel.name.split("-")[0] for wheel in wheels)


def try_fa3(shop):
    """A bad build can end the process that calls it, so the other stages see this one only once it has passed."""
    if not (shop.kit and shop.kit.fa3.exists()):
        raise Failed("there is no kit with FlashAttention 3. Make one with `tests/gpu-report prepare --fa3`.")
    trial = shop.folder / "fa3-on-trial"
    for folder in (trial, shop.fa3):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(shop.kit.fa3, trial, ignore=shutil.ignore_patterns("*.xz"), copy_function=shutil.copyfile)
    with lzma.open(shop.kit.fa3 / "fa3.so.xz") as packed, (trial / "fa3.so").open("wb") as library:
        shutil.copyfileobj(packed, library)
    if shop.rehearses:
        return "unpacked; only a GPU can probe it"
    folders = os.pathsep.join([str(trial), shop.environment()["PYTHONPATH"]])
    try:
        shop.python("-m", "gpu_report.probe", RECIPE="frontier", ATTENTION="fa3", KERNELS="none", PYTHONPATH=folders)
    except Failed as failure:
        raise Failed(f"the other stages go on without it: {failure}") from None
    trial.rename(shop.fa3)
    return None


def probe(shop):
    lines = shop.python("-m", "gpu_report.probe", **shop.settings("frontier"))
    refuse_fallback(lines)
    return ", ".join(line.split()[0] for line in lines if line.startswith(("attention:", "kernels:")))


def read_prices(shop, stage, attention):
    path = shop.kit and shop.kit.price_list(stage, attention)
    if not (path and path.exists()):
        shop.report.say(f"There are no prices for {stage} with ATTENTION={attention}: see `tests/gpu-report prepare`.")
        return {"launches": []}
    prices = json.loads(path.read_bytes())
    shop.report.say(f"The prices are predictions for an H100, under torch {prices['torch']}: {prices['title']}.")
    if prices["script"] != script_version():
        shop.report.say("They are of another version of the script.")
    return prices


def profile_step(stage, recipe, shop, **variables):
    path = shop.runs / stage / "trace.json.gz"
    options = "--no-stock", "--repeats=16", "--profile", path
    shop.python("-m", "golf", "bench", "step", *options, **shop.settings(recipe) | variables)
    trace = launches.read_trace(path)
    step = trace["golf"]
    timed = f"{step['median_ms']:.1f} ms a step, attention:{step['attention']} kernels:{step['kernels']}"
    measured = launches.on_host(trace) if shop.rehearses else launches.on_device(trace)
    if not measured:
        raise Failed(f"{timed}, but the profiler saw nothing of the GPU. It needs CUPTI, and the right to use it.")
    prices = read_prices(shop, stage, "torch" if shop.rehearses else step["attention"])
    shop.report.say(launches.comparison(measured, prices["launches"]))
    return timed + (f"; predicted {prices['step_ms']:.1f}" if prices["launches"] else "")


def bench(name, shop):
    shop.python("-m", "golf", "bench", name, **shop.settings("window") if shop.rehearses else {})


def time_collectives(shop):
    shop.python(*TORCHRUN, "-m", "golf", "bench", "comm")


def run_tests(shop):
    # Only their files, since to collect the others would take every library of the project.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu\b", path.read_text())]
    lines = shop.python("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", *files)
    return lines[-1].strip("= ")

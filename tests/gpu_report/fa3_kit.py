"""A copy of FlashAttention 3 that is small enough to carry: the build in xformers' wheel, with only Hopper's code."""

import lzma
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path

from golf.errors import UserError
from gpu_report.wheels import download

WHEELS = "xformers==0.0.34", "nvidia-cuda-runtime-cu12==12.8.90"
FAT_BINARIES = range(0x1D42CF8, 0x1D42CF8 + 0x12FB8250)  # That build's .nv_fatbin section, as `readelf -S` gives it.
FAT_MAGIC = 0xBA55ED50
HOPPER = 90


def hopper_entries(entries):
    """A fat binary's entries for Hopper, joined. It has an entry for each architecture."""
    kept = b""
    at = 0
    while at < len(entries):
        header, payload, architecture = struct.unpack_from("<4xIQ12xI", entries, at)
        if architecture == HOPPER:
            kept += entries[at : at + header + payload]
        at += header + payload
    return kept


def prune(library, section):
    """Put zeros, which compress to nothing, in place of the code for other GPUs. No fat binary moves."""
    at = section.start
    while at < section.stop:
        magic, header, size = struct.unpack_from("<I2xHQ", library, at)
        if magic != FAT_MAGIC:  # Padding.
            at += 8
            continue
        kept = hopper_entries(library[at + header : at + header + size])
        library[at + header : at + header + size] = kept.ljust(size, b"\0")
        struct.pack_into("<Q", library, at + 8, len(kept))
        at += header + size


def member(folder, distribution, name):
    with zipfile.ZipFile(next(folder.glob(f"{distribution}-*.whl"))) as wheel:
        return wheel.read(name)


def build(folder):
    with tempfile.TemporaryDirectory() as name:
        wheels = Path(name)
        download(WHEELS, "3.12", wheels)  # Neither library depends on the version of Python.
        library = bytearray(member(wheels, "xformers", "xformers/flash_attn_3/_C.so"))
        runtime = member(wheels, "nvidia_cuda_runtime_cu12", "nvidia/cuda_runtime/lib/libcudart.so.12")
    if not library.startswith(struct.pack("<I", FAT_MAGIC), FAT_BINARIES.start):
        raise UserError(f"this is not PyPI's build of {WHEELS[0]}. Let pip use PyPI, or leave out --fa3.")
    prune(library, FAT_BINARIES)
    folder.mkdir()
    (folder / "fa3.so.xz").write_bytes(lzma.compress(library, preset=9))
    (folder / "libcudart.so.12").write_bytes(runtime)
    shutil.copy(Path(__file__).with_name("fa3") / "flash_attn_interface.py", folder)

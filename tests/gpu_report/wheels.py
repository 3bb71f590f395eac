"""Download wheels for another machine: x86-64 Linux, with a given Python."""

import subprocess
import sys

from golf.errors import UserError

# pip takes a tag to mean that one alone, and not the older ones too.
PLATFORMS = ("manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def download(requirements, python, folder):
    print(f"downloading {', '.join(requirements)}", flush=True)
    target = [f"--python-version={python}", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
    options = "--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"
    if subprocess.call([sys.executable, "-m", "pip", "download", *options, *target, "--dest", folder, *requirements]):
        raise UserError(f"pip could not get these wheels for Python {python}; the cause is above. It needs a network.")

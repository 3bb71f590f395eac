#!/usr/bin/env bash
# From a fresh machine to a finished run: environment, data, launch. Settings are variables:
#
#   SEED=1337 ./run.sh
#
# docs/running.md lists those that this script reads, and docs/knobs.md those of train_gpt.py.
set -euo pipefail

script=${BASH_SOURCE[0]}
while [[ -L $script ]]; do  # Link by link, since an older Mac's readlink takes no -f.
    target=$(readlink -- "$script")
    [[ $target == /* ]] || target=$(dirname -- "$script")/$target
    script=$target
done
root=$(cd -P -- "$(dirname -- "$script")" >/dev/null && pwd)
python=${PYTHON:-python3}

if (($#)); then
    echo "usage: [NAME=value ...] $0    (it takes variables, not arguments; see docs/running.md)" >&2
    [[ $1 == -h || $1 == --help ]] && exit 0
    exit 2
fi
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "error: $python is missing or older than 3.10. Install a newer one, or name it with PYTHON=." >&2
    exit 2
fi

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -B -m golf.launch.environment  # -B keeps __pycache__ out of the checkout.

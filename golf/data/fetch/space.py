"""Whether the disks have room, asked before a long job and not during it."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from golf.errors import UserError


def check_space(growth: Mapping[Path, int]) -> None:
    """`growth` is the bytes that each folder will gain. Folders on one disk share its free space."""
    for folder in growth:
        sharing = [other for other in growth if other.stat().st_dev == folder.stat().st_dev]
        needed = sum(growth[other] for other in sharing)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"this needs {needed / 1e9:.2f} GB in {' and '.join(map(str, sharing))}, where {free / 1e9:.2f} GB "
                "are free. Make room, or choose another --data-dir or fewer --train-shards."
            )

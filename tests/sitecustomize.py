"""Python runs this at the start of each process that has this folder on its PYTHONPATH, as those of the tests do."""

import gc

gc.set_threshold(100_000)  # torch and its compiler make millions of lasting objects, which each collection reads again.

"""`python -m golf.launch` starts a run in this interpreter, as run.sh does once it has chosen one."""

import sys

from golf.launch.start import main

if __name__ == "__main__":
    sys.exit(main())

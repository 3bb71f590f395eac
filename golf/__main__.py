"""`python -m golf` is the `golf` command."""

import sys

from golf.cli import main

if __name__ == "__main__":
    sys.exit(main())

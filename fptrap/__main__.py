"""`python -m fptrap`."""

import sys

from fptrap.cli import main

if __name__ == "__main__":
    sys.exit(main())

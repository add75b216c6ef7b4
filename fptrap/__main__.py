"""`python -m fptrap`."""

import sys

from fptrap.imports import preload

if __name__ == "__main__":
    preload("fptrap.cli")  # the working directory is first on sys.path
    from fptrap.cli import main

    sys.exit(main())

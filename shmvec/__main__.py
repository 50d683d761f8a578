"""`python -m shmvec` is the `shmvec` command."""

import sys

from shmvec.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

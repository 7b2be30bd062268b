"""Lets `python -m topomap` run the command."""

import sys

from topomap.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

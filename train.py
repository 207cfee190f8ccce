"""The same as `towers train`."""

import sys

from towers.cli.main import main

if __name__ == "__main__":
    sys.exit(main(command="train"))

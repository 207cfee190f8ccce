import sys

from towers.cli.main import main

sys.exit(main())

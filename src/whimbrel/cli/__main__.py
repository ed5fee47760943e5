"""`python -m whimbrel.cli` is `whimbrel`."""

import sys

from whimbrel.cli.main import main

sys.exit(main())

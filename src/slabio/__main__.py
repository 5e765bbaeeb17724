"""``python -m slabio``."""

import sys

from slabio.cli import main

sys.exit(main())

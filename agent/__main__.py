"""`python -m agent` is the `bayplan` command."""

import sys

from agent.cli.main import main

sys.exit(main())

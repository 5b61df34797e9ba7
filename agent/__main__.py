"""`python -m agent` is the `bayplan` command."""

import sys

from agent import affinity

affinity.keep_off_pinned_cpus()

from agent.cli.main import main  # noqa: E402

sys.exit(main())

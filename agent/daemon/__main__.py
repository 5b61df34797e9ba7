"""`python -m agent.daemon --config FILE`, as systemd or `bayplan serve` starts it."""

import gc
import os
import sys

from agent import affinity

affinity.keep_off_pinned_cpus()
# Start-up makes many objects and no garbage, and a container is waiting.
gc.disable()
# makedirs gives its mode to the last folder only.
os.umask(os.umask(0o022) | 0o022)

from agent.daemon import no_tls  # noqa: E402
from agent.daemon.main import main  # noqa: E402

no_tls.replace_ssl()

sys.exit(main(sys.argv[1:]))

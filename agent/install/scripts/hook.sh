#!/bin/sh
# bayplan-hook STAGE, with the container's state on standard input.
# Written by `bayplan install`, which replaces it.

# A rootless runtime cannot enter the agent's folder, and its containers are not bayplan's.
if [ -x @PYTHON@ ] && [ -r @MODULE@ ] && { [ -x @RUN_DIR@ ] || [ ! -e @RUN_DIR@ ]; }; then
    exec @CLIENT@ "$@"
fi
exit 0

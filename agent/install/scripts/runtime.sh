#!/bin/sh
# Wraps: @WRAPS@
# Written by `bayplan install`, which replaces it.
# It exports nothing and never forks, so the runtime inherits what the caller gave.

# Looks for the subcommand behind runc's and crun's global options.
concerns_bayplan() {
    while [ $# -gt 1 ]; do
        case $1 in
        --root | --rootless | --log | --log-format | --log-level | --cgroup-manager | --criu) shift 2 ;;
        -root | -rootless | -log | -log-format | -criu) shift 2 ;;
        --help | -help | -h | '-?' | --usage | --version | -version | -v | -V) return 1 ;;
        --) shift; break ;;
        -?*) shift ;;
        *) break ;;
        esac
    done
    case ${1-} in
    create | update | delete) return 0 ;;
    exec)
        shift $(($# - 1))
        [ ! -r @RUN_DIR@/limits."$1" ] || read -r bayplan_limits <@RUN_DIR@/limits."$1"
        [ ! -f @RUN_DIR@/exec/"$1" ] || return 0 # the container has CPUs for its commands
        ;;
    esac
    return 1
}
unset bayplan_limits

# A rootless runtime cannot enter the agent's folder, and its containers are not bayplan's.
if concerns_bayplan "$@" && [ -x @PYTHON@ ] && [ -r @MODULE@ ] && { [ -x @RUN_DIR@ ] || [ ! -e @RUN_DIR@ ]; }; then
    set -- @CLIENT@ @RUNTIME@ "$@"
else
    set -- @RUNTIME@ "$@"
fi
# A command in a container inherits the rlimits that bayplan gave the container.
if [ -n "${bayplan_limits-}" ] && command -v prlimit >/dev/null; then
    exec prlimit $bayplan_limits "$@"
fi
exec "$@"

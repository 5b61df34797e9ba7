"""`bayplan noise`: what else runs on a pinned pod's CPUs."""

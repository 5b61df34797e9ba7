"""Builds the packages that `make dist` puts in dist/. None of this runs on a node."""

"""The archive for bug reports."""

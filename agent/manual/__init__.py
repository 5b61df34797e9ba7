"""Manual pages and shell completion, derived from the command line's parser."""

"""Who gets which CPUs and memory nodes. Nothing here does I/O."""

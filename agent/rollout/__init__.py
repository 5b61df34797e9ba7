"""What the chart's pods do: install, preview or remove on one node, and report it."""

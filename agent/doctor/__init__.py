"""`bayplan doctor` and `bayplan config check`: they read the node, and change nothing."""

"""The NRI door: a resident relay, and the agent's handlers for what it passes on."""

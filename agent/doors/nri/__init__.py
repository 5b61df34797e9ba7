"""The NRI door, in the agent."""

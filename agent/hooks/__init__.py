"""The doors through which runtimes reach the agent."""

"""What outlives the agent's process: the checkpoint and the undo records."""

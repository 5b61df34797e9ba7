"""The OCI door, in the agent."""

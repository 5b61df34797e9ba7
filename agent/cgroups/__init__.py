"""Changes to cgroups that no runtime makes on the agent's behalf."""

"""What the agent reads from the host outside sysfs and cgroups."""

"""The machine, as sysfs describes it."""

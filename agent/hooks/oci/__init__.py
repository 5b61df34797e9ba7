"""The OCI door: hooks and a wrapper around the runtime, with no process between events."""

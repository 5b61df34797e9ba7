"""The wrapper and the hook: short processes that the runtime starts for one container."""

from tests.engine.conftest import agent, cluster, host, tunable

__all__ = ["agent", "cluster", "host", "tunable"]

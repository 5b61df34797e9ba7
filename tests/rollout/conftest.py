from tests.doctor.conftest import agent, bayplan, cluster, cri, host  # noqa: F401

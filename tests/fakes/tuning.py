"""A configuration that permits all host tuning, and a pod that asks for most of it."""

CONFIG = """
[tuning]
allow = ["load-balancing", "host-processes", "interrupts", "wake-latency", "governor", "frequency",
         "realtime", "realtime-budget", "kernel-work", "exec-cpus"]
cgroup_keys = ["memory.*"]
[profiles.quiet]
load_balancing = false
interrupts = false
wake_latency = 0
governor = "performance"
frequency = "2.5GHz-3GHz"
realtime_budget = "100%"
"""
QUIET = {"profile.bayplan": "quiet"}
CRIO = "cri-o", "1.33.13"

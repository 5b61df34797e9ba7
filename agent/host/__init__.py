"""The host outside its cgroups: devices, interrupts, power, threads and the kubelet's files."""

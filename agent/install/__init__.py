"""Setting a node up: systemd units, the OCI programs and the runtimes' configuration."""

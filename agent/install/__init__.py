"""Setting a node up: systemd units and the runtime's NRI switch."""

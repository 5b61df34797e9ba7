"""Times NRI plugins from the runtime's side of the socket."""

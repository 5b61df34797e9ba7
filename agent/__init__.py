"""bayplan: a node agent between the container runtime and the kernel."""

"""Lists the node's containers without the agent's help: from the runtimes' bundles, or through CRI."""

"""What the cluster is told about this node. Only `herald` and `inventory` run in the agent."""

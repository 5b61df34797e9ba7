"""What the cluster is told about this node. Only `trigger` and `inventory` run in the agent."""

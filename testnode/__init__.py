"""A virtual Kubernetes node on which bayplan is tested and demonstrated."""

"""Resource plugins: the agent's side of the API, and the plugin that comes with bayplan."""

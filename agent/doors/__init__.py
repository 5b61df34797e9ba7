"""The agent's side of each door: a request from `agent.hooks` in, an event for the engine, a reply out."""

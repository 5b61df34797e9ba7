"""What the runtime talks to. These programs run outside the agent, and start without site-packages."""

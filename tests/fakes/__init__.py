"""Stand-ins for the programs that bayplan talks to."""

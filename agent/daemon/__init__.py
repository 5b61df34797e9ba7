"""The agent as a process: started by a connection, and ending when idle."""

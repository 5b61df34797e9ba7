"""The agent as a process: started by a connection, gone when idle."""

"""The relay: the one resident process. It holds the NRI connection, and imports only modules in C."""

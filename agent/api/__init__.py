"""gRPC servers and clients. Imported on first use."""

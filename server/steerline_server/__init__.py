"""The gRPC server: rpc/ -> calls/ -> scheduler -> engines/."""

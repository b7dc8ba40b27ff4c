"""The gRPC edge. Protobuf messages go no further in."""

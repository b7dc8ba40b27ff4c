"""The shared path, which computes no token's state twice."""

"""The `steerline` command."""

"""`make bench-steering`: how well, and how fast, `tune` finds a steer."""

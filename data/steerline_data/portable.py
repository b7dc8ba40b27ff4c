"""The default of `export` and `bake`, which the command's help shows without importing the SDK."""

DEFAULT_MIN_KEPT = 0.7  # of the live steer's effect. Half of its dose keeps about 0.5.

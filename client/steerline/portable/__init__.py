"""Taking a steer away: `export` to a control vector, and `bake` into a checkpoint. docs/portable.md describes both."""

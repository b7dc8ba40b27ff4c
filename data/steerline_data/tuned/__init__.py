"""The result of `tune`: its record, its folder, and how it is shown."""

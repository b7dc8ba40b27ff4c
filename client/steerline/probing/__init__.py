"""A fitted probe on other states: what its file keeps, which dumps it can read, and how well it does on them."""

"""What a result says at a glance: for `steerline show`, a notebook and the page."""

"""What can be read from a pass through the model: a module for each kind, with the type of its result."""

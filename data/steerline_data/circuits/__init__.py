"""A circuit: a model's edges in the order of their scores, and how much of a behaviour the first of them carry."""

"""Loading a model, and knowing its family and its sites."""

"""What runs the model. `base.py` is the whole interface."""

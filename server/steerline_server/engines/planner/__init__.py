"""Which rows a batch needs. It works on NumPy arrays alone: no tensors and no model. Start at `phases.py`."""

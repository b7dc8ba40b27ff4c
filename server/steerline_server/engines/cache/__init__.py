"""Which token each slot of the KV pool holds, and who may have how many slots. No tensors. Start at `batch.py`."""

"""Which token each slot of the KV pool holds, and who may have how many slots. It holds no tensors."""

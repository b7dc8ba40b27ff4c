"""Readers of other tools' sparse autoencoders. Each gives weights and settings, of which `Sae.load` makes an SAE."""

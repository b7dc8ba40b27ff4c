"""What an SAE's features mean: reading a dump of them, and showing what was found."""

"""For each type of readout: what it adds to an item's requests, and how it reads the replies."""

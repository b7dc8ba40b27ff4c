"""Which parts of a model make its answer: direct effects, estimated patches, and the edges of a circuit."""

"""Writing fixed edits into a copy of a checkpoint. `steerline.bake` finds `baker.py` through an entry point."""

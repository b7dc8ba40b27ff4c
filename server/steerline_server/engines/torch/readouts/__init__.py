"""The torch engine's code for each readout. The shared and the plain path both use it."""

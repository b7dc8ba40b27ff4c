"""Attention over a forest of rows."""

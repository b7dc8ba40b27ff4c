"""What the page holds and computes. Nothing here knows of a browser."""

"""The search behind `tune`. `search.py` has its steps in order."""

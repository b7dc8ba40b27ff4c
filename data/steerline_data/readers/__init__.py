"""The readers of users' files: tables of prompts or cases, vectors, and sparse autoencoders."""

"""From prompts to tokens, and from generated tokens back to text."""

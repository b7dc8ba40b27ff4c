"""The flags that several commands share, and what they make of them."""

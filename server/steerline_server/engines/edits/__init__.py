"""What a steer does to a state, and to which tokens. Every engine shares this."""

"""What the tests of several folders share: tiny models, real servers and the reference."""

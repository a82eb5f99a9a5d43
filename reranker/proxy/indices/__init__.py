"""The configured indices: their policies, and how to read them."""

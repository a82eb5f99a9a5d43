"""What a caller's request means, and the ways in which it can end."""

"""The way of one search, from its candidates to its page."""

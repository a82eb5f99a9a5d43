"""Turn documents into an index."""

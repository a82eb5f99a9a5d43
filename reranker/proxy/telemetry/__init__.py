"""Metrics and the impression log."""

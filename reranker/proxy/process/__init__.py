"""Ports, workers and signals."""

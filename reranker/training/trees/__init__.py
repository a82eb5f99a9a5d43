"""Boost trees with LightGBM."""

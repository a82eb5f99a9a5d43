"""Fold batches of rankings into sums, and sums into ratios with intervals."""

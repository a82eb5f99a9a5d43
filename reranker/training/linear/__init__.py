"""Fit DELTR's linear weights."""

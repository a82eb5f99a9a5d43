"""The types and array functions that every layer shares."""

"""What users call: each policy checks its arguments, and returns a plan."""

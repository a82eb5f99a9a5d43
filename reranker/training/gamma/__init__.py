"""Choose γ by what it does to held-out rankings."""

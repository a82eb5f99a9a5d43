"""HTTP in and out: one file for each kind of request."""

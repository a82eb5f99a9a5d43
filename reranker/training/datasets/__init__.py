"""From a table to checked lists of judged rows, here or on a cluster."""

"""Turn tables, logs and rerankers into batches of rankings."""

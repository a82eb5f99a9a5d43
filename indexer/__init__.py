"""Load documents with group attributes into OpenSearch or Elasticsearch."""

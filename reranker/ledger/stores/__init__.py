"""Where the proxy's books are kept: SQLite on one machine, Valkey or Redis for replicas."""

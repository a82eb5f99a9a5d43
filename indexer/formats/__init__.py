"""Read each kind of file that users bring."""

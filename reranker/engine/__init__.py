"""Read groups and features from an index, for training and serving alike."""

"""Arrays that are stored as chunks behind a chain of filters."""

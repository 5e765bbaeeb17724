"""Reading, writing and rechunking across ranks."""

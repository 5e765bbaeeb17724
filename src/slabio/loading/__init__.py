"""From what a user names as a source to one catalog that every rank holds."""

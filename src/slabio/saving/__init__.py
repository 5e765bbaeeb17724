"""From what a user hands to `save` to a committed file."""

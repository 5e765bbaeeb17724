"""The public calls that read or write a whole source."""

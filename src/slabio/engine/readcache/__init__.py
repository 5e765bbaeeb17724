"""What an open dataset keeps between reads, and the short path that small reads take."""

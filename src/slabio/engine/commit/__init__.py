"""Transactions, the locks that guard them, and recovery after a kill."""

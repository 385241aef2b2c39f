"""Rows as users pass and receive them. Nothing here does I/O."""

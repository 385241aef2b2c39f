"""Certified search over any source of candidates. Nothing here does I/O."""

"""Filters as trees, which every engine answers alike. Nothing here does I/O."""

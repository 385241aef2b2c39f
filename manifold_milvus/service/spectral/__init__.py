"""Spectral ranking on a live collection: building, keeping up with writes, and searching."""

"""The client's verbs: search and spectral ranking joined to the store."""

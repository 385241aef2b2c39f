"""Our collections in any engine: schema, spec, formats, writes and the swap of a reindex."""

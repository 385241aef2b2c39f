"""The only importer of pymilvus: schema, codec, stored spec, and each engine's quirks."""

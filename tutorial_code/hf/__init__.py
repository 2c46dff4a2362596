"""Our engine on transformers' models, and our loop inside its `generate`."""

"""Measuring and checking: `score`, `grade`, `Trace`, `check_model`, `check_batch_invariance`."""

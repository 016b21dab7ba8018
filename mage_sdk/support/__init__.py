"""Plumbing that knows nothing of games or models: errors, specs, seeds, threads, settings and logging."""

"""From IR to source: one emitter for each backend."""

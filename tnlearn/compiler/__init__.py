"""Text in, text out: from an expression to the source of its Triton and torch modules."""

"""A whole network as one operation."""

"""The networks of a fitted estimator: their shape, their predictions and their file."""

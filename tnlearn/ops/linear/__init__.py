"""The linear layer: its operation, a file for each route, and its tuning."""

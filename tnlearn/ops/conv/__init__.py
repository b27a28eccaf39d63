"""The convolutions: their operation, a file for each route, and their tuning."""

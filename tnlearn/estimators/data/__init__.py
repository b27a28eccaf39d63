"""From X and y to the numbers that a network trains on."""

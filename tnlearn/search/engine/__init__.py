"""What all searchers share: the data, the terms, and their fits."""

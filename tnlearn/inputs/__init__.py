"""What estimators and searchers share with their users: how they read parameters and data, and write files."""

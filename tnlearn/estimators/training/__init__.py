"""Fitting: from rows to the best weights, on one device or several."""

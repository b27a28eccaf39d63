"""What all searchers share: the data, the terms, and their fits.

Least squares is solved in one way for each job, from the quickest to the most exact:

- `scoring` ranks thousands of candidates at once, from Gram matrices, and needs no coefficients.
- `constants` needs coefficients and residuals for some dozens at every step, from Cholesky factors.
- `factor` reduces all rows by QR, for the formulas that users see. `finalists` chooses among its columns with shared
  coefficients, and `per_feature` with one for each feature.
"""

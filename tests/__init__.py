"""A regular package, so that child processes import this one and not another called `tests`."""

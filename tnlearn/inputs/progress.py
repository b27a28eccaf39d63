"""A progress bar that changes nothing else in the process."""

from tqdm.std import TqdmDefaultWriteLock, tqdm


class ProgressBar(tqdm):
    """tqdm's own lock is one for processes, and making it would fix the start method of `multiprocessing`."""

    monitor_interval = 0  # and no thread is left behind


ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)

"""Keeps NumPy's and SciPy's BLAS in the calling thread: its idle threads spin on the cores that torch needs."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_blas_thread() -> AbstractContextManager[object]:
    return _controller().limit(limits=1, user_api="blas")

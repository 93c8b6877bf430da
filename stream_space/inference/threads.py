"""Limit the thread counts of BLAS and PyTorch. They are global, and runs may overlap and end in any order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

_lock = threading.Lock()
_blas_limits: list[threadpool_limits] = []
_torch_thread_counts: list[int] = []
"""An entry for each open block. The first holds the value from before them all, and is removed last."""


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    with _lock:
        _blas_limits.append(threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _lock:
            _blas_limits.pop().restore_original_limits()


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Each thread also has a count of its own, so every block restores the original one."""
    with _lock:
        _torch_thread_counts.append(torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_torch_thread_counts[0])
            _torch_thread_counts.pop()

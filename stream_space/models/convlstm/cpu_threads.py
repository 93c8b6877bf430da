"""Spread a batch's windows over the cores. The kernels release the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

_get_thread_pool = cache(ThreadPoolExecutor)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def map_on_threads[T](function: Callable[[int], T], count: int) -> list[T]:
    """Return `function` of each index below `count`, using as many threads as PyTorch does.

    The caller is one of them, so it never waits for a thread that is queued for a busy core.
    """
    indices, results = iter(range(count)), {}

    def process_indices() -> None:
        for index in indices:
            results[index] = function(index)

    thread_count = torch.get_num_threads()
    pool, futures = _get_thread_pool(thread_count), []
    with suppress(RuntimeError):  # a pool takes no work once the main thread has returned
        for _ in range(min(thread_count, count) - 1):
            futures.append(pool.submit(process_indices))
    process_indices()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(count)]

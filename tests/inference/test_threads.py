from contextlib import ExitStack
from functools import partial

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from stream_space.inference.threads import use_one_blas_thread, use_one_torch_thread


def get_blas_thread_count():
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


@pytest.mark.parametrize(
    "use_one_thread, get_thread_count",
    [(use_one_blas_thread, get_blas_thread_count), (use_one_torch_thread, torch.get_num_threads)],
)
def test_overlapping_limits_may_end_in_any_order(use_one_thread, get_thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with threadpool_limits(2, "blas"):
        expected, first = get_thread_count(), ExitStack()
        first.enter_context(use_one_thread())
        with use_one_thread():
            assert get_thread_count() == 1
            first.close()
        assert get_thread_count() == expected

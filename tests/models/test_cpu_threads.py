"""The threads that the CPU kernels run on."""

import threading

import pytest
import torch

from stream_space.models.convlstm.cpu_threads import map_on_threads


@pytest.fixture(autouse=True)
def use_two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.mark.parametrize("count", [0, 1, 2, 100])
def test_results_are_in_index_order(count):
    assert map_on_threads(str, count) == [*map(str, range(count))]


def test_the_caller_does_all_the_work_once_the_interpreter_shuts_down(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert map_on_threads(str, 3) == ["0", "1", "2"]


def test_an_error_on_another_thread_reaches_the_caller():
    caller, barrier = threading.current_thread(), threading.Barrier(2, timeout=60)

    def raise_on_worker(_):
        barrier.wait()  # so that each thread takes one index
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        map_on_threads(raise_on_worker, 2)

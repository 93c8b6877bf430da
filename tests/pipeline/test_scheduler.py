"""The scheduler, with an executor that records its batches and runs each one only when released."""

import threading
import time
from contextlib import closing
from queue import ShutDown
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_space.inference.executors.base import InferenceExecutor
from stream_space.inference.requests import InferenceRequest
from stream_space.pipeline.overload import (
    MAX_BURST_S,
    SKIP_ADAPTATION_S,
    SKIP_WINDOW_S,
    assign_due_times,
    shed_load,
)
from stream_space.pipeline.scheduler import BatchScheduler
from stream_space.pipeline.semaphore import FairSemaphore
from stream_space.pipeline.stages import PreprocessedWindow

FRAMES = np.zeros(1, np.float32)
TIMEOUT_S = 60


def make_request(source, number, reset_state=False, frames=FRAMES):
    return InferenceRequest(frames, 0, (source, number), reset_state)


class CountingExecutor(InferenceExecutor):
    """Its response is the number of earlier windows that the stream's state has seen."""

    def __init__(self, batch_size=8, windows_per_stream=1, is_released=False):
        self.batch_size, self.windows_per_stream, self.batches = batch_size, windows_per_stream, []
        self.released = threading.Event()
        if is_released:
            self.released.set()

    def get_batch_size(self, spec):
        return self.batch_size

    def warm_up(self):
        self.released.wait()

    def close(self):
        self.released.set()

    def predict_batch(self, spec, requests, states):
        if spec == "broken":
            raise ValueError("the engine broke")
        self.batches.append([request.window_key for request in requests])
        responses = []
        for state in states:
            responses.append(state.arrays.get("count", 0))
            time.sleep(0)  # lets another thread run between the read and the write
            state.arrays["count"] = responses[-1] + 1
        return responses


def collect_batches(queued, batch_size=8, is_real_time=False):
    """Return the batches for `queued`, a list of (spec, requests) that are all submitted beforehand."""
    executor, futures = CountingExecutor(batch_size), []
    with closing(BatchScheduler([executor])) as scheduler:
        for spec, requests in queued:
            futures += map(scheduler.open_client(spec, True, is_real_time).submit_request, requests)
        executor.released.set()
        for future in futures:
            future.result(TIMEOUT_S)
    return executor.batches


def wait_for_waiters(semaphore, waiter_count):
    deadline = time.monotonic() + TIMEOUT_S
    while len(semaphore._waiters) < waiter_count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_flooding_client_gets_one_turn_like_the_others():
    queued = [
        ("a", [make_request(source, n) for n in range(count)]) for source, count in enumerate([50, 2, 2])
    ]
    batches = collect_batches(queued, batch_size=2)
    assert [sorted(batch) for batch in batches[:3]] == [[(0, 0), (1, 0)], [(0, 1), (2, 0)], [(1, 1), (2, 1)]]


def test_a_fair_semaphore_admits_waiters_in_order_and_before_a_thread_that_returns():
    semaphore, admitted = FairSemaphore(1), []

    def enter_semaphore(name):
        with semaphore:
            admitted.append(name)

    with semaphore:
        for index in range(3):
            threading.Thread(target=enter_semaphore, args=[index], daemon=True).start()
            wait_for_waiters(semaphore, index + 1)
    enter_semaphore("returning")
    assert admitted == [0, 1, 2, "returning"]


def test_windows_that_arrive_while_no_core_is_free_are_split_evenly_between_the_threads():
    cores, executors = FairSemaphore(1), [CountingExecutor(is_released=True) for _ in range(2)]
    with closing(BatchScheduler(executors, cores)) as scheduler:
        with cores:
            futures = [scheduler.open_client("a", True).submit_request(make_request(n, 0)) for n in range(6)]
            wait_for_waiters(cores, 2)
        for future in futures:
            future.result(TIMEOUT_S)
    assert max(len(batch) for executor in executors for batch in executor.batches) == 3
    assert all(executor.batches for executor in executors)


def test_a_batch_holds_one_spec():
    batches = collect_batches([(spec, [make_request(index, 0)]) for index, spec in enumerate("abab")])
    assert batches == [[(0, 0), (2, 0)], [(1, 0), (3, 0)]]


@pytest.mark.parametrize("is_real_time, first_batch", [(False, [(0, 0), (1, 0), (2, 0)]), (True, [(0, 0)])])
def test_one_clients_recordings_are_batched_unless_that_would_delay_a_live_window(is_real_time, first_batch):
    requests = [make_request(recording, n, reset_state=n == 0) for recording in range(3) for n in range(2)]
    assert collect_batches([("a", requests)], is_real_time=is_real_time)[0] == first_batch


def test_idle_windows_do_not_use_up_a_turn():
    requests = [make_request(0, n, frames=FRAMES if n > 2 else None) for n in range(5)]
    assert [*map(len, collect_batches([("a", requests)]))] == [4, 1]


def test_a_stalled_client_does_not_delay_a_batch():
    with closing(BatchScheduler([CountingExecutor(is_released=True)])) as scheduler:
        _, client = (scheduler.open_client("a", True, True) for _ in range(2))
        assert [client.submit_request(make_request(0, n)).result(TIMEOUT_S) for n in range(3)] == [0, 1, 2]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=60),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=3),
)
def test_each_stream_keeps_its_order_and_state_on_any_executors(submissions, executor_sizes):
    executors = [CountingExecutor(*sizes, is_released=True) for sizes in executor_sizes]
    with closing(BatchScheduler(executors)) as scheduler:
        clients = [scheduler.open_client("ab"[index % 2], is_stateful=index > 0) for index in range(4)]
        counts, expected, futures = [0] * 4, [], []
        for index, reset_state in submissions:
            expected.append(0 if reset_state or index == 0 else counts[index])
            counts[index] = expected[-1] + 1
            futures.append(clients[index].submit_request(make_request(index, 0, reset_state)))
        assert [future.result(TIMEOUT_S) for future in futures] == expected


def test_an_engine_error_fails_only_its_clients():
    with closing(BatchScheduler([CountingExecutor(is_released=True)])) as scheduler:
        broken, working = (scheduler.open_client(spec, True) for spec in ("broken", "a"))
        with pytest.raises(ValueError, match="broke"):
            broken.submit_request(make_request(0, 0)).result(TIMEOUT_S)
        assert working.submit_request(make_request(1, 0)).result(TIMEOUT_S) == 0


def test_one_streams_error_does_not_fail_the_rest_of_its_batch():
    class FailingExecutor(CountingExecutor):
        def predict_batch(self, spec, requests, states):
            is_broken = any(request.window_key == (1, 0) for request in requests)
            return super().predict_batch("broken" if is_broken else spec, requests, states)

    with closing(BatchScheduler([executor := FailingExecutor()])) as scheduler:
        futures = [scheduler.open_client("a", True).submit_request(make_request(n, 0)) for n in range(3)]
        executor.released.set()
        assert [future.exception(TIMEOUT_S) is None for future in futures] == [True, False, True]


def test_closing_a_client_wakes_its_consumer():
    with closing(BatchScheduler([CountingExecutor()])) as scheduler:
        future = (client := scheduler.open_client("a", True)).submit_request(make_request(0, 0))
        client.close()
        with pytest.raises(ShutDown):
            future.result(TIMEOUT_S)


@pytest.mark.parametrize(
    "lateness_s, expected",
    [(-60, (False, False)), (SKIP_ADAPTATION_S + 1e-3, (True, False)), (SKIP_WINDOW_S + 1e-3, (True, True))],
)
def test_overload_skips_adaptation_first_and_then_windows(lateness_s, expected):
    request = shed_load(make_request(0, 0), lateness_s)
    assert (request.skip_adaptation, request.skip_window) == expected


def test_a_burst_is_due_at_nearly_its_recorded_pace_up_to_a_limit():
    burst = [PreprocessedWindow(SimpleNamespace(arrival_time=100), make_request(0, 0))] * 200
    due_times = [due_time for _, due_time in assign_due_times(burst, hop_s=0.1)]
    assert due_times[:3] == pytest.approx([100, 100.09, 100.18]) and due_times[-1] == 100 + MAX_BURST_S

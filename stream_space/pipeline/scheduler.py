"""Batch the windows of many streams for a few executors.

A *client* is one source under one adapter. A *stream* is a sequence of its windows that depend on each other:
it starts where the adapter is reset, and is a single window if the adapter has no state. Different streams
can share a batch, or run on different executors at once.
"""

import heapq
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from queue import ShutDown
from typing import NamedTuple

from stream_space.inference.executors.base import InferenceExecutor
from stream_space.inference.requests import InferenceRequest, InferenceResponse, StreamState
from stream_space.inference.spec import PredictorSpec
from stream_space.pipeline.overload import shed_load


class _Job(NamedTuple):
    request: InferenceRequest
    due_time: float
    future: Future[InferenceResponse]


@dataclass(order=True)
class _Stream:
    index: int
    client: SchedulerClient = field(compare=False)
    state: StreamState = field(default_factory=StreamState, compare=False)
    jobs: deque[_Job] = field(default_factory=deque, compare=False)
    is_scheduled: bool = field(default=False, compare=False)
    """Whether it is in its client's `ready_streams`, or in a batch."""

    def pop_jobs(self, window_count: int) -> list[_Job]:
        """Remove jobs until `window_count` of them need the network. Idle and skipped ones cost nothing."""
        jobs, now = [], time.monotonic()
        while self.jobs and window_count:
            job = self.jobs.popleft()
            request = shed_load(job.request, now - job.due_time)
            window_count -= request.frames is not None and not request.skip_window
            jobs.append(job._replace(request=request))
        return jobs


class SchedulerClient:
    """The caller bounds the number of its unresolved futures, and so its memory."""

    def __init__(
        self, condition: threading.Condition, spec: PredictorSpec, is_stateful: bool, is_real_time: bool
    ) -> None:
        self.spec, self.is_stateful, self.is_real_time = spec, is_stateful, is_real_time
        self.error: BaseException | None = None
        self.ready_streams: list[_Stream] = []
        """A heap, since the caller waits for the oldest stream first."""
        self.futures: set[Future[InferenceResponse]] = set()
        self._condition, self._stream = condition, _Stream(0, self)

    def submit_request(
        self, request: InferenceRequest, due_time: float = math.inf
    ) -> Future[InferenceResponse]:
        """Return the response's future. Work is skipped if it starts well after the monotonic `due_time`."""
        job = _Job(request, due_time, Future())
        with self._condition:
            if self.error:
                raise self.error
            if request.reset_state or not self.is_stateful:
                self._stream = _Stream(self._stream.index + 1, self)
            self.futures.add(job.future)
            self._stream.jobs.append(job)
            if not self._stream.is_scheduled:
                self.schedule_stream(self._stream)
        return job.future

    def schedule_stream(self, stream: _Stream) -> None:
        """Make `stream` available for a batch if it has jobs. The caller holds the lock."""
        stream.is_scheduled = bool(stream.jobs) and not self.error
        if stream.is_scheduled:
            heapq.heappush(self.ready_streams, stream)
            self._condition.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Fail the unresolved futures and later requests with `error`, by default `ShutDown`."""
        with self._condition:
            self.error = self.error or error or ShutDown()
            self.ready_streams.clear()
            self._stream.jobs.clear()
            while self.futures:
                self.futures.pop().set_exception(self.error)


class BatchScheduler:
    """Serves its clients round-robin. A batch takes what is ready once it has a core, and waits no longer."""

    def __init__(
        self, executors: Sequence[InferenceExecutor], cores: AbstractContextManager[object] | None = None
    ) -> None:
        """`close` closes the executors too. Each batch is chosen and run while holding `cores`."""
        self._executors, self._cores, self._condition = (
            executors,
            cores or nullcontext(),
            threading.Condition(),
        )
        self._clients: list[SchedulerClient] = []
        """The least recently served comes first."""
        self._error: BaseException | None = None
        self._idle_count = 0
        self._threads = [
            threading.Thread(target=self._run_batches, args=[executor], name="stream-space-inference")
            for executor in executors
            for _ in range(executor.concurrency)
        ]
        for thread in self._threads:
            thread.start()

    def open_client(
        self, spec: PredictorSpec, is_stateful: bool, is_real_time: bool = False
    ) -> SchedulerClient:
        """Return a new client. While a real-time one is open, a batch holds one stream of each client."""
        client = SchedulerClient(self._condition, spec, is_stateful, is_real_time)
        with self._condition:
            self._clients.append(client)
            client.error = self._error
        return client

    def cancel_clients(self, error: BaseException | None = None) -> None:
        """Close all present and future clients with `error`, by default `ShutDown`."""
        with self._condition:
            self._error = self._error or error or ShutDown()
            for client in self._clients:
                client.close(self._error)
            self._condition.notify_all()

    def close(self) -> None:
        self.cancel_clients()
        for executor in self._executors:
            executor.close()
        for thread in self._threads:
            thread.join()

    def _run_batches(self, executor: InferenceExecutor) -> None:
        try:
            executor.warm_up()
            while self._wait_for_stream():
                with self._cores:
                    if batch := self._take_batch(executor):
                        self._run_batch(executor, batch)
        except BaseException as error:
            self.cancel_clients(error)

    def _wait_for_stream(self) -> bool:
        """Block until a stream is ready, and return False if the scheduler is cancelled instead."""
        with self._condition:
            self._idle_count += 1
            self._condition.wait_for(lambda: self._error or self._has_ready_stream())
            return not self._error

    def _has_ready_stream(self) -> bool:
        return any(client.ready_streams for client in self._clients)

    def _take_batch(self, executor: InferenceExecutor) -> list[tuple[_Stream, list[_Job]]]:
        """Return this idle thread's part of the ready streams, which other threads may have taken."""
        with self._condition:
            idle_count, self._idle_count = self._idle_count, self._idle_count - 1
            if not self._has_ready_stream():
                return []
            self._clients = [client for client in self._clients if not client.error]
            spec = next(client.spec for client in self._clients if client.ready_streams)
            max_turns = 1 if any(client.is_real_time for client in self._clients) else None
            # A client gets its second turn after every other client has had its first.
            rounds = zip_longest(*([c] * len(c.ready_streams) for c in self._clients if c.spec == spec))
            turns = [client for clients in islice(rounds, max_turns) for client in clients if client]
            del turns[min(executor.get_batch_size(spec), math.ceil(len(turns) / idle_count)) :]
            self._clients.sort(key=set(turns).__contains__)
            streams = [heapq.heappop(client.ready_streams) for client in turns]
            self._condition.notify()  # for the streams that were left
            return [(stream, stream.pop_jobs(executor.windows_per_stream)) for stream in streams]

    def _run_batch(self, executor: InferenceExecutor, batch: list[tuple[_Stream, list[_Job]]]) -> None:
        rows = [(stream, job) for stream, jobs in batch for job in jobs]
        try:
            responses = executor.predict_batch(
                batch[0][0].client.spec,
                [job.request for _, job in rows],
                [stream.state for stream, _ in rows],
            )
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].client.close(error)
            else:  # the states are unchanged, so each stream runs again alone, to find those that fail
                for item in batch:
                    self._run_batch(executor, [item])
            return
        with self._condition:
            for (stream, job), response in zip(rows, responses, strict=True):
                if not stream.client.error:
                    stream.client.futures.remove(job.future)
                    job.future.set_result(response)
            for stream, _ in batch:
                stream.client.schedule_stream(stream)

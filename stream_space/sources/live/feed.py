"""`Feed`: a live source that a user's own driver or callback fills."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import EVENT_DTYPE, Events, Recording, Sensor, copy_events
from stream_space.sources.arrays import EventArrayConverter
from stream_space.sources.live.base import LiveSource
from stream_space.sources.live.receiver.backlog import Backlog
from stream_space.sources.live.receiver.batch import POLL_INTERVAL_S, Batches, ReceivedBatch
from stream_space.sources.settings import ReadSettings, TimeUnit

START_TIMEOUT_S = 120.0
"""How long `push` waits on a full backlog that no run has started to read."""
MAX_LEAD_S = 5.0
"""A producer that is ahead of real time may pause for as long as its lead, up to this, without a silence."""


class Feed:
    """A source for `run` that any thread fills with `push`. `sensor` is "WxH".

    Leaving `with feed:` closes it. An exception in that block also fails the run.
    """

    def __init__(self, sensor: str | Sensor, time_unit: TimeUnit | None = None) -> None:
        settings = ReadSettings(source="", sensor=str(sensor), time_unit=time_unit)
        assert settings.sensor is not None
        self.sensor = settings.sensor
        self.converter, self.backlog = EventArrayConverter(settings.time_unit), Backlog(lossless=True)
        self.closed = self.has_reader = False
        self._lock = threading.Lock()

    def push(self, events: Any) -> None:
        """Queue a copy of `events`, a structured array with fields t, x, y and optionally p.

        While over 256 MiB are queued, it blocks until the run has read some. Once the run has ended, the
        oldest events are dropped instead.
        """
        with self._lock:
            if self.closed:
                raise StreamSpaceError(f"{self} is closed, so it takes no more events. Make a new Feed.")
            try:
                blocks = list(self.converter(events))
            except StreamSpaceError as error:
                raise StreamSpaceError(f"The caller of {self}.push: {error}") from None
            deadline = time.monotonic() + START_TIMEOUT_S
            while not self.backlog.wait_for_space(POLL_INTERVAL_S):
                if not self.has_reader and time.monotonic() > deadline:
                    raise StreamSpaceError(
                        f"{self} is full, and no run has read it for {START_TIMEOUT_S:g} s. "
                        "Push from another thread, or pass the arrays to run() as an iterable."
                    )
            for block in blocks:
                self.backlog.put_batch(ReceivedBatch(block.tobytes(), len(block)))

    def close(self) -> None:
        """Let the run end, once it has read what was pushed."""
        with self._lock:
            self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            if error is not None and not self.closed:
                message = f"its producer raised {error!r}, so the events are incomplete."
                self.backlog.put_batch(ReceivedBatch(error=message))
            self.closed = True

    def __repr__(self) -> str:
        return f"Feed({self.sensor})"


class FeedSource(LiveSource):
    format = "NumPy"
    supports_backpressure = True

    def __init__(self, feed: Feed, settings: ReadSettings) -> None:
        super().__init__(str(feed), settings)
        self.feed = feed
        if settings.time_unit not in (None, feed.converter.time_unit):
            raise StreamSpaceError("A Feed converts times as they are pushed. Give time_unit to Feed itself.")

    def __iter__(self) -> Iterator[Recording]:
        self.feed.has_reader = self.feed.backlog.lossless = True
        try:
            for recording in super().__iter__():
                yield replace(recording, has_polarity=self.feed.converter.has_polarity)
        finally:
            self.feed.backlog.lossless = False

    def stop(self) -> None:
        super().stop()
        self.feed.backlog.lossless = False  # a producer must not wait for a run that has ended

    def receive_batches(self) -> Batches:
        backlog = self.feed.backlog
        start_time = due_time = time.monotonic()
        yield ReceivedBatch(address=self.spec, size=self.feed.sensor.size)
        while not (self.feed.closed or self.stopping.is_set()):
            now = time.monotonic()  # taken first, so that a scheduling delay is not measured as silence
            if batch := backlog.take_batch(POLL_INTERVAL_S):
                times = np.frombuffer(batch.data, EVENT_DTYPE)["t"]
                duration_s = max(0, int(times[-1] - times[0])) / 1e6 if len(times) else 0
                due_time = min(max(due_time, now) + duration_s, now + MAX_LEAD_S)
                # What was pushed while the run started up is not late.
                yield replace(batch, arrival_time=max(batch.arrival_time, start_time))
            elif now >= due_time:
                yield ReceivedBatch(arrival_time=now)
        end_time = time.monotonic()
        while (rest := backlog.take_batch(0)) is not None:
            yield replace(rest, arrival_time=max(rest.arrival_time, start_time))
            if rest.arrival_time > end_time:  # a driver may go on pushing after the run has stopped
                return

    def decode_batch(self, batch: ReceivedBatch) -> Events:
        return copy_events(batch.data)

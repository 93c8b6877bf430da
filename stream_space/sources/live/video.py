"""The base class of live video sources, which decodes frames on a thread and reconnects."""

import threading
import time
from typing import Any

from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import Events, copy_events
from stream_space.sources.live.base import LiveSource
from stream_space.sources.live.receiver.backlog import Backlog
from stream_space.sources.live.receiver.batch import Batches, EndOfStream, ReceivedBatch, ReceiveError
from stream_space.sources.live.receiver.reconnect import receive_with_reconnect
from stream_space.sources.settings import ReadSettings
from stream_space.sources.video.decoding import decode_frames, import_pyav

RETRY_INTERVAL_S = 1.0
_HEARTBEAT_INTERVAL_S = 0.1
_JOIN_TIMEOUT_S = 0.5
"""How long a stopped source waits for its thread, which FFmpeg blocks while a camera stalls."""


class LiveVideoSource(LiveSource):
    """The frames' timestamps drive the clock, so network jitter changes no event and closes no window early.

    The clock follows the wall clock only between connections, which all belong to one recording.
    """

    def __init__(self, spec: str, settings: ReadSettings) -> None:
        super().__init__(spec, settings)
        self._av = import_pyav()
        self._origin_time: float | None = None
        """When the stream's clock was 0, on `time.monotonic`'s clock, as of the latest frame."""

    def open_container(self) -> Any:
        """Return an open PyAV container."""
        raise NotImplementedError

    def describe_error(self, error: Exception) -> str:
        """Return the cause and the remedy for an `error` that occurred before the first frame."""
        raise NotImplementedError

    def is_finite(self, container: Any) -> bool:
        """Return whether `container` is a recording, which is played once, in real time."""
        return False

    def receive_batches(self) -> Batches:
        backlog = Backlog()
        arguments = self._read_connections(), self.stopping
        thread = threading.Thread(target=backlog.fill_from, args=arguments, daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not self.stopping.is_set():
                if (batch := backlog.take_batch(_HEARTBEAT_INTERVAL_S)) or self.listening.is_set():
                    yield batch or ReceivedBatch()
        finally:
            self.stop()
            thread.join(_JOIN_TIMEOUT_S)
        while batch := backlog.take_batch(0):
            yield batch

    def decode_batch(self, batch: ReceivedBatch) -> Events:
        return copy_events(batch.data)

    def _read_connections(self) -> Batches:
        for batch in receive_with_reconnect(self._read_frames, RETRY_INTERVAL_S):
            if batch.end_us is None:
                batch.end_us = self._get_clock_us()
            yield batch

    def _get_clock_us(self) -> int:
        return 0 if self._origin_time is None else round((time.monotonic() - self._origin_time) * 1e6)

    def _read_frames(self) -> Batches:
        """Yield a batch for each frame of one connection. Raise `ReceiveError` if it gives no frame."""
        offset_us = None
        try:
            with self.open_container() as container:
                is_finite, open_time = self.is_finite(container), time.monotonic()
                is_untimed = container.format.flags & self._av.format.Flags.no_timestamps.value
                clock = time.monotonic if is_untimed and not is_finite else None
                for events, sensor, seconds in decode_frames(container, self._record_incident, clock):
                    if is_finite:
                        self.stopping.wait(open_time + seconds - time.monotonic())
                    offset_us = self._get_clock_us() if offset_us is None else offset_us
                    end_us = offset_us + round(seconds * 1e6)
                    self._origin_time = time.monotonic() - end_us / 1e6
                    data = events.copy()
                    data["t"] += offset_us
                    yield ReceivedBatch(
                        data.tobytes(), len(data), address=self.spec, size=sensor.size, end_us=end_us
                    )
                if is_finite:
                    raise EndOfStream
        except StreamSpaceError as error:
            raise ReceiveError(str(error)) from None
        except (OSError, ValueError, self._av.FFmpegError) as error:
            if offset_us is None:  # any later error is a disconnection
                raise ReceiveError(self.describe_error(error)) from None
        if offset_us is None:
            raise ReceiveError("it gives no video frames.")

    def _record_incident(self, kind: str, message: str) -> None:
        self.tally.record_incident(kind, f"{self.spec}: {message}")

"""The base class of live sources, which turns received batches into recordings."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from urllib.parse import urlsplit

from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import Events, Recording, Sensor
from stream_space.core.redaction import redact_credentials
from stream_space.sources import reordering
from stream_space.sources.base import Source, resolve_sensor
from stream_space.sources.live.receiver.batch import Batches, ReceivedBatch
from stream_space.sources.settings import ReadSettings

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
INCIDENT_MESSAGES = {
    "backlog overflows": "events were not read in time, and the oldest were discarded.",
    "camera overflows": "the camera's driver overflowed, and lost an unknown number of events.",
    "clock wraps": "the 32-bit clock wrapped; timestamps were unwrapped.",
    "datagrams lost": "the socket's buffer overflowed, so the count of lost events is an estimate. "
    "Raise net.core.rmem_max, or slow the sender.",
    "disconnections": "the source disconnected; reconnecting.",
    "malformed datagrams": "skipped malformed datagrams. Is the format right?",
    "second senders": "two senders use this port, and the later one is ignored. Give each its own port.",
    "reconnections": "the source reconnected.",
}


class LiveSource(Source):
    """A subclass implements `receive_batches` and `decode_batch`."""

    live = True
    supports_backpressure = False
    is_real_time = True
    """Whether a silence means a still scene, so that the clock advances without events."""
    format: str

    def __init__(self, spec: str, settings: ReadSettings) -> None:
        super().__init__()
        self.spec = spec
        self.sensor = settings.sensor
        self.address: str | None = None
        """The resolved address without credentials, once `listening` is set."""

    def receive_batches(self) -> Batches:
        """Yield batches until `stopping` is set and the backlog is drained."""
        raise NotImplementedError

    def decode_batch(self, batch: ReceivedBatch) -> Events:
        """Return the events in `batch`, and add any rejected ones to its losses and incidents."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Recording]:
        self.decode_batch(ReceivedBatch())  # compiles
        reordering.compile_kernels()
        with closing(self.receive_batches()) as batches:
            if (first := next(batches, None)) is None:
                return
            if first.address is None:
                raise StreamSpaceError(f"{self.spec}: {first.error}")
            self.address = redact_credentials(first.address)
            self.sensor = resolve_sensor(self.sensor, Sensor(*first.size) if first.size else None, self.spec)
            assert self.sensor is not None
            template = Recording(self.address, self.sensor, (), self.format)
            log.info("%slistening on %s", self.tally.log_prefix, self.address)
            self.listening.set()
            errors: list[str] = []
            chunks = self._decode_batches(chain([first], batches), errors)
            idle_timeout_s = self.idle_timeout_s if self.is_real_time else None
            yield from reordering.assemble_recordings(chunks, template, self.tally, idle_timeout_s)
        if errors:  # raised last, so that the events before the failure are yielded
            raise StreamSpaceError(f"{self.spec}: {errors[0]}")

    def _decode_batches(
        self, batches: Iterator[ReceivedBatch], errors: list[str]
    ) -> Iterator[reordering.Chunk]:
        for batch in batches:
            events = self.decode_batch(batch)
            for kind, count in batch.incidents.items():
                if count:
                    self.tally.record_incident(kind, f"{self.address}: {INCIDENT_MESSAGES[kind]}", count)
            if batch.error:
                errors.append(batch.error)
            off_sensor_count = self.tally.incidents["events off the sensor"]
            yield reordering.Chunk(events, batch.lost_count, batch.arrival_time, batch.end_us)
            off_sensor_count = self.tally.incidents["events off the sensor"] - off_sensor_count
            if batch.data:
                self.tally.last_data_time = batch.arrival_time
                self.tally.decode_error = self._describe_decode_error(batch, len(events), off_sensor_count)

    def _describe_decode_error(
        self, batch: ReceivedBatch, decoded_count: int, off_sensor_count: int
    ) -> str | None:
        if batch.incidents.get("malformed datagrams") and decoded_count <= batch.event_count // 2:
            return f"Data arrives, but it is not in the format {self.format}. Give the sender's format."
        if off_sensor_count > decoded_count / 2:
            return f"Most events lie outside the {self.sensor} sensor. Check --sensor and the format."
        return None


def parse_host_and_port(spec: str, example: str) -> tuple[str, int]:
    try:
        url = urlsplit(spec)
        if url.port is not None and url.path in ("", "/"):
            return url.hostname or LOOPBACK, url.port
    except ValueError:
        pass
    raise StreamSpaceError(f"{spec!r} has no valid host and port. Write it like {example}")

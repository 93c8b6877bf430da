"""The base class of sources, and their statistics."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stream_space.core.errors import IncompleteError, StreamSpaceError
from stream_space.core.events import Recording, Sensor
from stream_space.core.redaction import redact_credentials
from stream_space.seeding import generator
from stream_space.sources.settings import ReadSettings

log = logging.getLogger(__name__)

Item = TypeVar("Item")
MAX_MESSAGES = 100
IDLE_TIMEOUT_S = 0.1
UNREADABLE_FILES = "unreadable files"


@dataclass
class SourceStatistics:
    """A source's event counts, incidents and warnings. They are saved in the store."""

    events_read: int = 0
    events_dropped: int = 0
    incidents: Counter[str] = field(default_factory=Counter)
    messages: list[str] = field(default_factory=list)
    message_times: dict[str, float] = field(default_factory=dict, compare=False)
    """When each of `messages` last occurred, on `time.monotonic`'s clock."""
    last_event_time: float | None = None
    """When the latest event arrived, on `time.monotonic`'s clock."""
    last_data_time: float | None = None
    """When a live source last received any data, decodable or not, on the same clock."""
    decode_error: str | None = None
    """The cause and the remedy, while most of a live source's data cannot be decoded."""
    silent: bool = False
    """Whether a live source that gave events has given none for a second."""
    on_silence: Callable[[bool], object] = field(default=lambda silent: None, repr=False, compare=False)
    """Called from the reading thread each time that `silent` changes."""
    log_prefix: str = field(default="", compare=False)
    """Names the source in the log, if it is one of several."""

    def record_incident(self, kind: str, message: str, count: int = 1) -> None:
        """Add `count` incidents of `kind`. Each distinct `message` is logged once, so it holds no counter."""
        self.incidents[kind] += count
        self.log_message(message)

    def log_message(self, message: str) -> None:
        message = redact_credentials(message)
        if message in self.messages or len(self.messages) < MAX_MESSAGES:
            self.message_times[message] = time.monotonic()
            if message not in self.messages:
                self.messages.append(message)
                log.warning("%s%s", self.log_prefix, message)


def check_unreadable_files(incidents: Mapping[str, int], result: object = None) -> None:
    """Raise `IncompleteError` with `result` if `incidents` counts any unreadable file."""
    if count := incidents.get(UNREADABLE_FILES):
        raise IncompleteError(
            f"{count} of the files could not be read, and the results leave them out. "
            "Repair or remove the files that the warnings name.",
            result,
        )


def resolve_sensor(requested: Sensor | None, stated: Sensor | None, source: str = "it") -> Sensor | None:
    """Return the `requested` or the `stated` sensor size, and raise if the two differ."""
    if requested and stated and requested != stated:
        raise StreamSpaceError(
            f"{source} states a sensor of {stated}, but --sensor says {requested}. "
            "Leave out --sensor; --crop keeps a part of the image."
        )
    return requested or stated


def order_items[Item](items: list[Item], settings: ReadSettings, label: Callable[[Item], Any]) -> list[Item]:
    """Return `items`, shuffled if `settings.shuffle`, then sorted by `label` if `settings.by_class`."""
    if settings.shuffle:
        items = [items[index] for index in generator(settings.seed, "shuffle").permutation(len(items))]
    return sorted(items, key=label) if settings.by_class else items


class Source:
    """An iterable of recordings. Read each recording's packets before requesting the next.

    The constructor validates its arguments and does no slow work. A live source starts to receive when it is
    iterated, and then logs a line with the word `listening`.
    """

    live = False
    supports_backpressure = True
    """Whether it waits for a slow reader, instead of dropping events."""
    idle_timeout_s = IDLE_TIMEOUT_S
    """Without backpressure, the silence after which its clock advances with the wall clock."""

    def __init__(self) -> None:
        self.tally = SourceStatistics()
        self.listening, self.stopping = threading.Event(), threading.Event()

    def __iter__(self) -> Iterator[Recording]:
        raise NotImplementedError

    def stop(self) -> None:
        """Make a live source yield what it has received, and end. Thread-safe."""
        self.stopping.set()

    @property
    def fingerprint(self) -> str | None:
        """A hash that changes with the data; None if the settings determine the data, or it is live."""
        return None

    @property
    def fraction_read(self) -> float | None:
        """Progress from 0 to 1; None if the length is unknown."""
        return None

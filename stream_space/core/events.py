"""Event arrays, packets and recordings."""

import re
from bisect import bisect_left
from collections.abc import Buffer, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_space.core.errors import StreamSpaceError

EVENT_DTYPE = np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("p", "u1")])
"""`t` in microseconds as recorded; `x` and `y` in pixels from the top left; `p` 1 for ON, 0 for OFF."""

type Events = NDArray[Any]

NO_EVENTS: Events = np.empty(0, EVENT_DTYPE)
MAX_SENSOR_SIDE = 8192
PAUSE_US = 10_000_000
"""After this long with no event, a recording counts as paused until events return."""

# numpy copies structured arrays field by field; as opaque bytes they copy several times faster.
_OPAQUE = np.dtype((np.void, EVENT_DTYPE.itemsize))


def make_events(t: ArrayLike, x: ArrayLike, y: ArrayLike, p: ArrayLike = 0) -> Events:
    """Return an `EVENT_DTYPE` array shaped like `t` (microseconds); `x`, `y` and `p` are broadcast."""
    events = np.empty(np.shape(t), EVENT_DTYPE)
    events["t"], events["x"], events["y"], events["p"] = t, x, y, p
    return events


def copy_events(buffer: Buffer) -> Events:
    """Return a writable copy of the events in `buffer`. Unlike `bytearray`, NumPy copies without the GIL."""
    return np.frombuffer(buffer, np.uint8).copy().view(EVENT_DTYPE)


def concatenate_events(parts: Iterable[Events]) -> Events:
    return np.concatenate([part.view(_OPAQUE) for part in (NO_EVENTS, *parts)]).view(EVENT_DTYPE)


def select_events(events: Events, selector: NDArray[Any]) -> Events:
    """Return `events[selector]` for a boolean mask or an index array, faster than NumPy's indexing."""
    indices = np.flatnonzero(selector) if selector.dtype == bool else selector
    return events.view(_OPAQUE).take(indices).view(EVENT_DTYPE)


def split_events(events: Events, time_us: int) -> tuple[Events, Events]:
    """Return views of the sorted `events` before `time_us`, and from `time_us` on."""
    # np.searchsorted would first copy the whole strided column.
    index = bisect_left(events["t"], time_us)
    return events[:index], events[index:]


@dataclass(frozen=True)
class Sensor:
    width: int
    height: int

    def __post_init__(self) -> None:
        if not (0 < self.width <= MAX_SENSOR_SIDE and 0 < self.height <= MAX_SENSOR_SIDE):
            raise StreamSpaceError(
                f"A sensor of {self} is not possible: each side must be 1 to {MAX_SENSOR_SIDE} pixels."
            )

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(r"\s*(\d+)\s*x\s*(\d+)\s*", text, re.IGNORECASE):
            return cls(int(match[1]), int(match[2]))
        raise StreamSpaceError(f"{text!r} is not a sensor size. Write WIDTHxHEIGHT, such as 346x260.")


PERSON_BOX_M = 1.6
"""The side of a person's square bounding box in metres. The box is centred on the sternum."""


class Box(NamedTuple):
    """A rectangle in sensor pixels. It may extend past the sensor's edges."""

    left: float
    top: float
    width: float
    height: float


class Span(NamedTuple):
    """A labelled interval of a recording. `label` is a class name or a 1-based class number."""

    label: str
    start_us: int
    end_us: int


@dataclass(frozen=True)
class Packet:
    """All of a recording's events in [start_us, end_us), sorted by time and on the sensor.

    A recording's packets tile its time: the first starts at its first event, each starts where the one
    before ended, and a finite recording's last ends just after its last event. An empty packet says that
    time has passed.
    """

    events: Events
    start_us: int
    end_us: int
    dropped_count: int = 0
    """Events lost or rejected since the previous packet."""
    arrival_time: float = 0.0
    """When the packet's end arrived, on `time.monotonic`'s clock."""

    def split_at_time(self, time_us: int) -> tuple[Self, Self]:
        before, after = split_events(self.events, time_us)
        return (
            replace(self, events=before, end_us=time_us),
            replace(self, events=after, start_us=time_us, dropped_count=0),
        )


type Packets = Iterable[Packet]


@dataclass(frozen=True)
class Recording:
    """One event stream on one continuous clock. `packets` is lazy and can be iterated once."""

    name: str
    sensor: Sensor
    packets: Packets
    format: str = "events"
    has_polarity: bool = True
    spans: tuple[Span, ...] = ()
    """Labelled intervals, as in a label file."""
    clip_label: str | None = None
    """The label of the whole recording, from the name of its directory."""
    origin: str = ""
    """The file or person that it comes from. Training keeps each origin on one side of its split."""
    index: int = 0
    """Its index within its source. Random streams are keyed on this index, not on `name`."""

    def read(self) -> Events:
        """Return all events as one array."""
        return concatenate_events(packet.events for packet in self.packets)

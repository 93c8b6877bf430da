"""Scoring of announced gestures against labelled spans, during a run or from a store."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import add, attrgetter
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from stream_space.analysis.debouncer import SegmentSettings
from stream_space.analysis.labels import Labeller
from stream_space.core.events import Span
from stream_space.core.prediction import Prediction

if TYPE_CHECKING:
    from stream_space.models.settings import ModelSettings

LABEL_TOLERANCE_US = 500_000
"""An announcement this close to a span still matches it, since a label's edges are approximate."""


class Announcement(NamedTuple):
    name: str
    start_us: int
    """The start of its segment."""
    time_us: int
    """The end of the window that announced it."""


@dataclass(frozen=True)
class AnnouncementScore:
    """Counts over labelled recordings. `+` sums two scores."""

    missed: int = 0
    repeated: int = 0
    """Announcements of a labelled gesture after its first."""
    false: int = 0
    """Announcements that match no labelled gesture."""
    duration_us: int = 0
    """The scored source time; 0 if no recording has labels."""
    delays_us: tuple[int, ...] = ()
    """For each gesture that was found, the source time from its start to its announcement."""

    def __add__(self, other: AnnouncementScore) -> AnnouncementScore:
        return AnnouncementScore(*map(add, vars(self).values(), vars(other).values(), strict=True))

    @property
    def found(self) -> int:
        return len(self.delays_us)

    @property
    def false_per_hour(self) -> float | None:
        return self.false * 3.6e9 / self.duration_us if self.duration_us else None

    @property
    def median_delay_ms(self) -> float | None:
        return median(self.delays_us) / 1e3 if self.delays_us else None

    def to_dict(self) -> dict[str, float | None]:
        """Return the six metrics by name, all None if no recording has labels."""
        names = "found", "missed", "repeated", "false", "false_per_hour", "median_delay_ms"
        return {name: getattr(self, name) if self.duration_us else None for name in names}


def score_recording(
    spans: Sequence[Span],
    announcements: Iterable[Announcement],
    announced_classes: Collection[str],
    first_window: tuple[int, int],
    end_us: int,
) -> AnnouncementScore:
    """Return the score of a recording's windows, from `first_window` (start, end) to `end_us`.

    A recording without `spans` is not scored, nor is one of a single window, since an announcement needs two.
    In any other, time outside the spans of `announced_classes` is no gesture. A span that the first or last
    window cuts to less than a window is not counted as missed.
    """
    if not spans or end_us == first_window[1]:
        return AnnouncementScore()
    start_us, window_us = first_window[0], first_window[1] - first_window[0]
    gestures = sorted((span for span in spans if span.label in announced_classes), key=attrgetter("start_us"))
    starts, ends = (
        [span.start_us for span in gestures],
        [*accumulate((span.end_us for span in gestures), max)],
    )
    delays_us: dict[Span, int] = {}
    repeated = false = 0
    for name, segment_start_us, time_us in announcements:
        first = bisect_right(ends, segment_start_us - LABEL_TOLERANCE_US)
        stop = bisect_left(starts, time_us + LABEL_TOLERANCE_US)
        matches = [span for span in gestures[first:stop] if span.label == name]
        if unannounced := [span for span in matches if span not in delays_us]:
            overlaps_us = [min(s.end_us, time_us) - max(s.start_us, segment_start_us) for s in unannounced]
            span = unannounced[overlaps_us.index(max(overlaps_us))]
            delays_us[span] = max(0, time_us - max(span.start_us, start_us))
        elif matches:
            repeated += 1
        else:
            false += 1
    missed = sum(
        min(span.end_us, end_us) - max(span.start_us, start_us) >= min(window_us, span.end_us - span.start_us)
        for span in gestures
        if span not in delays_us
    )
    return AnnouncementScore(missed, repeated, false, end_us - start_us, (*delays_us.values(),))


class AnnouncementScorer:
    """Scores one stream's predictions, which must come in order. It keeps nothing of unlabelled ones."""

    def __init__(self, model: ModelSettings, settings: SegmentSettings) -> None:
        self._labeller = Labeller(model.class_names)
        self._announced_classes = settings.list_announced_classes(model.segment_rule)
        self._is_enabled = not model.framing.whole  # such a model gives one window per span, and no segments
        self._finished, self._recording_index = AnnouncementScore(), -1
        self._spans: list[Span] = []
        self._announcements: dict[int, Announcement] = {}
        self._first_window, self._end_us = (0, 0), 0

    def add_prediction(self, prediction: Prediction) -> None:
        window, segment = prediction.window, prediction.segment
        if self._is_enabled and window.recording.index != self._recording_index:
            self._finished, self._recording_index = self.compute_score(), window.recording.index
            self._spans, self._announcements = self._labeller.list_spans(window.recording), {}
            self._first_window = window.start_us, window.end_us
        self._end_us = window.end_us
        if self._spans and segment and segment.start_us not in self._announcements:
            self._announcements[segment.start_us] = Announcement(
                segment.name, segment.start_us, window.end_us
            )

    def compute_score(self) -> AnnouncementScore:
        """Return the score of all predictions so far."""
        announcements, extent = self._announcements.values(), (self._first_window, self._end_us)
        return self._finished + score_recording(self._spans, announcements, self._announced_classes, *extent)

"""A run's score and throughput."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stream_space.analysis.announcements import AnnouncementScore, AnnouncementScorer
from stream_space.analysis.debouncer import SegmentSettings
from stream_space.analysis.scoring import PredictionTable, Score
from stream_space.core.events import Events, Packet, Recording, split_events
from stream_space.core.prediction import Outcome, Prediction
from stream_space.pipeline.sinks.base import Run, Sink
from stream_space.windows import Window

SCORE_BATCH_SIZE = 256
SKIPPED_WINDOWS = "skipped windows"
_SKIP_MESSAGE = (
    "Processing fell behind real time and skipped windows, so gestures may be missed. "
    "Raise --hop-ms, use --adapter none, or give --overload wait."
)


class Scorer:
    """Scores windows in batches, which is much faster than one by one. It is thread-safe."""

    def __init__(self, background_class: str | None = None) -> None:
        self._background_class = background_class
        self.windows, self._score, self._lock = 0, Score(), threading.Lock()
        self._pending: list[PredictionTable] = []

    def add(self, prediction: Prediction) -> None:
        with self._lock:
            self.windows += 1
            self._pending.append(PredictionTable.from_prediction(prediction, self._background_class))
        if self.windows % SCORE_BATCH_SIZE == 0:
            self.score()

    def score(self) -> Score:
        """Return the score of all windows so far."""
        with self._lock:
            if self._pending:
                background_labels, *columns = zip(*self._pending, strict=True)
                self._score.add_table(PredictionTable(background_labels[0], *map(np.concatenate, columns)))
                self._pending.clear()
            return self._score


class SourceClock:
    """The source time that the windows have covered, summed over all recordings."""

    def __init__(self) -> None:
        self.covered_us = self._origin_us = 0
        self._recording_index = -1

    def advance(self, window: Window) -> int:
        """Return the window's start on this clock, in microseconds."""
        if window.recording.index != self._recording_index:
            self._recording_index, self._origin_us = window.recording.index, window.start_us - self.covered_us
        self.covered_us = window.end_us - self._origin_us
        return window.start_us - self._origin_us


class EventCounter:
    """Counts the events up to each window's end. A source's own count runs ahead of the predictions."""

    def __init__(self) -> None:
        self.event_count = 0
        """The events before the end of the last window that `pop_windows` removed."""
        self._packets: deque[tuple[int, Events]] = deque()
        self._window_counts: deque[int] = deque()

    def tee_recording(self, recording: Recording) -> Recording:
        """Return `recording`, with packets that are counted as they are read."""

        def tee_packets() -> Iterator[Packet]:
            for packet in recording.packets:
                self._packets.append((recording.index, packet.events))
                yield packet

        return replace(recording, packets=tee_packets())

    def add_window(self, window: Window) -> None:
        """Count the events between the previous window's end and this one's, and release them."""
        count = 0
        while self._packets and (index := self._packets[0][0]) <= window.recording.index:
            events = self._packets[0][1]
            remaining = split_events(events, window.end_us)[1] if index == window.recording.index else ()
            count += len(events) - len(remaining)
            if len(remaining):
                self._packets[0] = index, events[-len(remaining) :]
                break
            self._packets.popleft()
        self._window_counts.append(count)

    def pop_windows(self, window_count: int) -> None:
        """Add the events of the `window_count` oldest windows to `event_count`."""
        self.event_count += sum(self._window_counts.popleft() for _ in range(window_count))


class MetricsSink(Sink):
    def __init__(self, settings: SegmentSettings) -> None:
        self.scorer, self.clock, self.elapsed_s = Scorer(), SourceClock(), 0.0
        self._settings, self._lock = settings, threading.Lock()
        self._announcement_scorer: AnnouncementScorer | None = None

    def compute_announcement_score(self) -> AnnouncementScore:
        with self._lock:
            return (
                self._announcement_scorer.compute_score()
                if self._announcement_scorer
                else AnnouncementScore()
            )

    def start(self, run: Run) -> None:
        self.scorer = Scorer(run.model.settings.segment_rule.background_class)
        self._announcement_scorer = AnnouncementScorer(run.model.settings, self._settings)
        self._start_time, self._tally = time.monotonic(), run.source.tally

    def add(self, prediction: Prediction) -> None:
        if prediction.result.outcome == Outcome.WINDOW_SKIPPED:
            self._tally.record_incident(SKIPPED_WINDOWS, _SKIP_MESSAGE)
        assert self._announcement_scorer
        with self._lock:
            self._announcement_scorer.add_prediction(prediction)
        self.scorer.add(prediction)
        self.clock.advance(prediction.window)
        self.elapsed_s = time.monotonic() - self._start_time

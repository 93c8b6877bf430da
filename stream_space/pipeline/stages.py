"""The steps before and after the network, as plain synchronous code."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_space.analysis.debouncer import Debouncer
from stream_space.analysis.labels import Labeller
from stream_space.conditioning import network_inputs
from stream_space.conditioning.inputs import NetworkInput
from stream_space.conditioning.noise import remove_hot_pixels
from stream_space.core.events import Packet, Recording, Sensor, make_events
from stream_space.core.prediction import Outcome, Prediction, Segment
from stream_space.corruptions import corrupt
from stream_space.inference.requests import InferenceRequest, InferenceResponse
from stream_space.models.settings import ModelSettings
from stream_space.pipeline.settings import RunSettings
from stream_space.sources.base import SourceStatistics
from stream_space.windows import Window

MIN_QUEUED_WINDOWS = 8
"""How far each source's preprocessing may run ahead of its sinks, at least."""

type InputFunction = Callable[..., Iterator[NetworkInput]]
"""`network_inputs`, or an equivalent that runs in another process."""


class PreprocessedWindow(NamedTuple):
    window: Window
    request: InferenceRequest


def preprocess_windows(
    recordings: Iterable[Recording],
    model: ModelSettings,
    settings: RunSettings,
    tally: SourceStatistics | None = None,
    compute_inputs: InputFunction = network_inputs,
) -> Iterator[PreprocessedWindow]:
    """Yield each window of each recording with its inference request. Incidents are recorded in `tally`."""
    framing, hop_us = model.framing, settings.hop_us
    overlap = 0.0 if framing.whole else max(0.0, 1 - hop_us / framing.window_us)
    for recording in recordings:
        if tally and framing.polarity and not recording.has_polarity:
            message = "The model uses polarity and the events have none, so each counts half ON, half OFF."
            tally.record_incident("recordings without polarity", message)
        inputs = compute_inputs(recording, framing, hop_us, model.typical_events, settings.condition)
        for index, (window, frames) in enumerate(inputs):
            window_key, reset_state = (recording.index, window.number), not (index or settings.carry_state)
            request = InferenceRequest(
                frames, settings.seed, window_key, reset_state, overlap if index else 0.0
            )
            if frames is not None and settings.condition and model.accepts_unfiltered_frames:
                request = request._replace(
                    unfiltered_frames=window.to_frames(remove_hot_pixels(window.counts))
                )
            yield PreprocessedWindow(window, request)


def warm_up_preprocessing(model: ModelSettings, settings: RunSettings, compute_inputs: InputFunction) -> None:
    """Compile the kernels on one second of a circling blob, since an idle scene would bypass some."""
    t = np.arange(0, 1_000_000, 50)
    centre = 64 + 30 * np.stack([np.cos(t / 1e5), np.sin(t / 1e5)])
    x, y = centre + np.random.default_rng(0).uniform(-8, 8, centre.shape)
    recording = Recording("", Sensor(128, 128), [Packet(make_events(t, x, y, t // 50 % 2), 0, 1_000_000)])
    with suppress(Exception):  # the source raises it again, and so fails alone
        corrupted = corrupt(recording, settings.corrupt, settings.seed)
        recording = replace(corrupted, packets=[*corrupted.packets])
    list(preprocess_windows([recording], model, settings, None, compute_inputs))


class Postprocessor:
    """Adds the label, segment and timings to each response. It must get one source's windows in order."""

    def __init__(self, model: ModelSettings, settings: RunSettings, source_name: str | None = None) -> None:
        self._source_name = source_name
        self.class_names, self.labeller = model.class_names, Labeller(model.class_names)
        self.debouncer = Debouncer(settings.hop_us, model.segment_rule, settings)
        self._segment: Segment | None = None
        self._recording_index = -1

    def __call__(self, window: Window, response: InferenceResponse) -> Prediction:
        result, index = response.result, window.recording.index
        if result.outcome != Outcome.WINDOW_SKIPPED:
            name = None if result.outcome == Outcome.IDLE else self.class_names[result.prediction]
            middle_us = (window.start_us + window.end_us) // 2
            self._segment = self.debouncer.add_window(
                index, middle_us, name, float(result.probabilities.max())
            )
        elif index != self._recording_index:
            self._segment = None
        self._recording_index = index
        return Prediction(
            window,
            result,
            self.class_names,
            label=self.labeller(window),
            segment=self._segment,
            wall_time=time.time(),
            compute_ms=response.compute_ms,
            latency_ms=1e3 * (time.monotonic() - window.arrival_time),
            source=self._source_name,
        )

"""Labelled windows for training and validation, preprocessed by the same code as in a live run."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_space.analysis.labels import Labeller
from stream_space.conditioning import network_inputs
from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import Recording, Span
from stream_space.core.prediction import NO_GESTURE, NO_LABEL
from stream_space.core.settings import ProgressCallback
from stream_space.corruptions import GESTURE_C, corrupt
from stream_space.models.settings import ARCHITECTURES, ModelSettings
from stream_space.seeding import generator
from stream_space.sources.base import UNREADABLE_FILES, Source
from stream_space.sources.datasets.dvs_gesture import GESTURES
from stream_space.training.settings import TrainSettings
from stream_space.windows.frames import Framing

log = logging.getLogger(__name__)

MAX_BYTES = 12 << 30
UNCONDITIONED_FRACTION = 0.2
"""The fraction of training windows left unconditioned, so that the model also supports `--condition off`."""
CORRUPTED_NO_GESTURE_FRACTION = 0.3
"""The fraction of corrupted no_gesture windows kept. With all, the model would classify any blur as that."""


class Example(NamedTuple):
    frames: NDArray[np.float16]
    """[bin, polarity, row, column], scaled to a mean of 1, which fits float16 on any sensor."""
    event_count: float
    label: str
    conditioned: bool
    corrupted: bool
    corruption: str = ""
    """The name of a corrupted copy's corruption."""
    origin: int = 0
    """The index of its file or person within its source."""
    span: int = 0
    """The index of its labelled span or clip within its source."""


@dataclass(frozen=True)
class Examples:
    framing: Framing
    class_names: tuple[str, ...]
    typical_events: float
    training: list[Example]
    validation: list[Example]
    unreadable_files: int = 0

    @property
    def clean_validation(self) -> list[Example]:
        return [example for example in self.validation if not example.corrupted]

    def stack_frames(self, examples: list[Example]) -> NDArray[np.float32]:
        """Return the network's input for `examples`, as [example, bin, polarity, row, column]."""
        totals = [self.typical_events if example.conditioned else example.event_count for example in examples]
        frames = np.stack([example.frames for example in examples], dtype=np.float32)
        frames *= np.reshape(totals, (-1, 1, 1, 1, 1)) / frames[0].size
        return frames

    def encode_labels(self, examples: list[Example]) -> NDArray[np.int64]:
        """Return each example's index in `class_names`."""
        return np.array([self.class_names.index(example.label) for example in examples], np.int64)


def is_held_out(index: int) -> bool:
    """Return whether a class's recording `index` is for validation: every tenth is, from the third."""
    return index % 10 == 2


def collect_examples(
    source: Source,
    settings: TrainSettings,
    progress: ProgressCallback,
    framing: Framing | None = None,
    base: ModelSettings | None = None,
    held_out: bool | None = None,
) -> Examples:
    """Return the labelled windows of `source`, split into training and validation sets.

    `framing` defaults to one derived from `settings` and the first recording. Labels take the spelling of the
    classes of `base`. `held_out` puts every recording on one side of the split.
    """
    reader = _ExampleReader(settings, base)
    training: list[Example] = []
    validation: list[Example] = []
    for recording, in_split in split_recordings(source):
        framing = framing or _select_framing(recording, settings)
        is_validation = in_split if held_out is None else held_out
        for example in reader.read_recording(recording, framing, is_validation):
            (validation if is_validation else training).append(example)
            if (count := len(training) + len(validation)) * example.frames.nbytes > MAX_BYTES:
                raise StreamSpaceError(f"The frames need over {MAX_BYTES >> 30} GiB. Raise --hop-ms.")
            progress(f"Reading: {count:,} windows", source.fraction_read)
    if framing is None:
        raise StreamSpaceError(f"{settings.source} has no events. Give labelled recordings.")
    for label in sorted(reader.labels - {example.label for example in training + validation}):
        log.warning("No window of %r has motion in it, so that label is left out.", label)
    labels = {example.label for example in training}
    if held_out is None:
        validation = [example for example in validation if example.label in labels]
    typical_events = float(
        np.median([example.event_count for example in training if not example.corrupted] or [1])
    )
    unreadable_count = source.tally.incidents[UNREADABLE_FILES]
    return Examples(framing, sort_class_names(labels), typical_events, training, validation, unreadable_count)


def split_recordings(source: Source) -> Iterator[tuple[Recording, bool]]:
    """Yield each recording and whether it is held out. Recordings of one file or person stay together."""
    origin_counts: Counter[str | None] = Counter()
    origins_held_out: dict[str, bool] = {}
    for recording in source:
        if (origin := recording.origin or recording.name) not in origins_held_out:
            group = None if recording.spans else recording.clip_label
            origins_held_out[origin] = is_held_out(origin_counts[group])
            origin_counts[group] += 1
        yield recording, origins_held_out[origin]


def _select_framing(recording: Recording, settings: TrainSettings) -> Framing:
    architecture, follow = ARCHITECTURES[str(settings.arch)], bool(settings.follow)
    architecture = architecture if follow else architecture.select_for_sensor(recording.sensor)
    polarity, window_us = settings.polarity and recording.has_polarity, round(settings.window_ms * 1000)
    return Framing(window_us, architecture.bins, architecture.size, polarity, settings.whole_gestures, follow)


class _ExampleReader:
    """Cuts one source's recordings into examples, and numbers their origins and spans."""

    def __init__(self, settings: TrainSettings, base: ModelSettings | None) -> None:
        self.labels: set[str] = set()
        """Those of every window so far, even one without motion."""
        self._settings, self._rng = settings, generator(settings.seed, "examples")
        self._background = (base and base.segment_rule.background_class) or NO_GESTURE
        self._labeller = Labeller(base.class_names if base else ())
        self._origins: dict[str, int] = {}
        self._spans: dict[tuple[int, Span], int] = {}

    def read_recording(self, recording: Recording, framing: Framing, held_out: bool) -> Iterator[Example]:
        """Yield a recording's labelled windows, clean and corrupted in lockstep to bound buffering."""
        settings, rng, copies = self._settings, self._rng, {"": recording}
        if settings.calibrate if held_out else not settings.clean:
            severity = rng.integers(4, 6) if held_out else rng.integers(1, 6, 2).max()  # biased to severe
            name = str(rng.choice(list(GESTURE_C)))
            clean, to_corrupt = (replace(recording, packets=packets) for packets in tee(recording.packets))
            copies = {"": clean, name: corrupt(to_corrupt, [f"{name}:{severity}"], settings.seed)}
        # Without `keep` the model gets new classes, which the label files may number in their own way.
        if may_be_number := bool(settings.keep and recording.spans):
            self._labeller.check_numbering(recording.name, recording.spans)
        overlap = 5 if settings.start_from else 2  # fine-tuning has few recordings
        hop_us = round(settings.hop_ms * 1000) if settings.hop_ms else framing.window_us // overlap
        origin = self._origins.setdefault(recording.origin or recording.name, len(self._origins))
        inputs = (network_inputs(copy, framing, hop_us, math.prod(framing.shape)) for copy in copies.values())
        for pair in zip_longest(*inputs):
            for corruption, item in zip(copies, pair, strict=True):
                if not (item and (span := item.window.span)):
                    continue
                self.labels.add(label := self._resolve_label(span.label, may_be_number))
                if item.frames is None:
                    continue
                raw = item.window.frames
                conditioned = settings.condition and (held_out or rng.random() > UNCONDITIONED_FRACTION)
                frames = item.frames if conditioned else raw / max(raw.mean(), 1e-9)
                if corruption and label == self._background and rng.random() > CORRUPTED_NO_GESTURE_FRACTION:
                    continue
                yield Example(
                    frames.clip(max=np.finfo(np.float16).max).astype(np.float16),
                    float(raw.sum()),
                    label,
                    conditioned,
                    bool(corruption),
                    corruption,
                    origin,
                    self._spans.setdefault((recording.index, span), len(self._spans)),
                )

    def _resolve_label(self, label: str, may_be_number: bool) -> str:
        if re.fullmatch(r"(?i)no[\s_-]*gesture", label):
            return self._background
        index = self._labeller.find_class(label, may_be_number)
        return label if index == NO_LABEL else self._labeller.class_names[index]


def sort_class_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Return DVS Gesture's classes in IBM's label order, then others in natural order, then no_gesture."""
    labels = set(labels)
    others = sorted(
        labels - {*GESTURES, NO_GESTURE},
        key=lambda label: (re.sub(r"\d+", lambda n: n[0].zfill(20), label), label),
    )
    return tuple(name for name in (*GESTURES, *others, NO_GESTURE) if name in labels)

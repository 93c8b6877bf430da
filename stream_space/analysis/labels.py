"""Matching of a recording's labels to a model's classes."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import Recording, Span
from stream_space.core.names import normalize_name
from stream_space.core.prediction import NO_LABEL

if TYPE_CHECKING:
    from stream_space.windows import Window

log = logging.getLogger(__name__)

_UNBOUNDED_US = 1 << 62


class Labeller:
    """Maps labels to classes, ignoring letter case and separators. A label file may number them from 1."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self._by_spelling = {normalize_name(name): index for index, name in enumerate(class_names)}
        self._by_number = {str(index + 1): index for index in range(len(class_names))}
        self._unknown_labels: set[str] = set()
        self._checked_spans: Sequence[Span] = ()

    def __call__(self, window: Window) -> int:
        """Return the class index of the window's label, or NO_LABEL."""
        recording = window.recording
        if recording.spans is not self._checked_spans:
            self.check_spans(recording.name, recording.spans)
        return self.find_class(window.span.label, bool(recording.spans)) if window.span else NO_LABEL

    def find_class(self, label: str, may_be_number: bool = True) -> int:
        """Return the class index of `label`, or NO_LABEL."""
        if label in self.class_names:
            return self.class_names.index(label)
        by_number = self._by_number.get(label, NO_LABEL) if may_be_number else NO_LABEL
        return self._by_spelling.get(normalize_name(label), by_number)

    def list_spans(self, recording: Recording) -> list[Span]:
        """Return the spans whose label is a class, with its name. A labelled clip is one unbounded span."""
        spans = recording.spans or [Span(recording.clip_label or "", -_UNBOUNDED_US, _UNBOUNDED_US)]
        indices = (self.find_class(span.label, bool(recording.spans)) for span in spans)
        pairs = zip(spans, indices, strict=True)
        return [span._replace(label=self.class_names[index]) for span, index in pairs if index != NO_LABEL]

    def check_numbering(self, recording_name: str, spans: Sequence[Span]) -> None:
        """Raise for class numbers from 0."""
        if "0" not in self.class_names and any(span.label == "0" for span in spans):
            raise StreamSpaceError(
                f"{recording_name}: its labels use class numbers from 0, but classes are numbered from 1 "
                f"({self.class_names[0]}). Add 1 to each number, or write the class names."
            )

    def check_spans(self, recording_name: str, spans: Sequence[Span]) -> None:
        """Raise for class numbers from 0, and warn once about each other label that is not a class."""
        self._checked_spans = spans
        self.check_numbering(recording_name, spans)
        unknown = {span.label for span in spans if self.find_class(span.label) == NO_LABEL}
        for label in sorted(unknown - self._unknown_labels):
            log.warning("The label %r is not a class of this model, so its windows are not scored.", label)
        self._unknown_labels |= unknown

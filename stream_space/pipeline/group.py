"""Run several sources in one process, with one model and one scheduler."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from stream_space.core.errors import IncompleteError, StreamSpaceError
from stream_space.core.prediction import Prediction
from stream_space.pipeline.group_settings import Sources, resolve_source_settings
from stream_space.pipeline.lazy_runtime import LazyRuntime
from stream_space.pipeline.pipeline import GroupMembership, Pipeline
from stream_space.pipeline.view.server import LiveView
from stream_space.sources.factory import open_from_settings

log = logging.getLogger(__name__)

COMMITS_PER_S, MAX_COMMIT_INTERVAL_S = 4, 10
"""Over all stores together, since a commit takes more CPU time than a window."""


class PipelineGroup(Mapping[str, Pipeline]):
    """A `Pipeline` for each source, by name. One that fails or stalls does not affect the others."""

    def __init__(self, sources: Sources, out: str | Path | None = None, **options: Any) -> None:
        """The arguments are those of `run_many`. Invalid options raise here, before any source starts."""
        self.settings = resolve_source_settings(sources, out, options)
        """By name, for every source. A source that could not be opened has no pipeline."""
        self.errors: dict[str, Exception] = {}
        """Why each failed source failed, by name."""
        common = next(iter(self.settings.values()))
        self._view = LiveView(common.view_at) if common.has_view else None
        self._runtime = LazyRuntime()
        self._pipelines: dict[str, Pipeline] = {}
        commit_interval_s = min(len(self.settings) / COMMITS_PER_S, MAX_COMMIT_INTERVAL_S)
        for index, (name, settings) in enumerate(self.settings.items()):
            try:
                source = open_from_settings(settings)
            except (StreamSpaceError, OSError) as error:
                self._record_failure(name, error)
                if self._view:
                    self._view.add_failed_source(name, error)
            else:
                source.tally.log_prefix = f"Source {name}: "
                # Simultaneous commits would delay every source's window.
                commit_timing = commit_interval_s, commit_interval_s * index / len(self.settings)
                membership = GroupMembership(name, source, self._runtime, self._view, *commit_timing)
                self._pipelines[name] = Pipeline(settings, membership=membership)

    def __getitem__(self, name: str) -> Pipeline:
        return self._pipelines[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pipelines)

    def __len__(self) -> int:
        return len(self._pipelines)

    @property
    def interrupted(self) -> bool:
        return any(pipeline.interrupted for pipeline in self.values())

    @property
    def view_url(self) -> str | None:
        return self._view.url if self._view else None

    def stop(self) -> None:
        """Call every pipeline's `stop`."""
        for pipeline in self.values():
            pipeline.stop()

    def run(self, on_prediction: Callable[[Prediction], object] = lambda _: None) -> None:
        """Run every source to its end, and then raise `IncompleteError` if any failed.

        `on_prediction` is called on a separate thread for each source.
        """

        def run_pipeline(name: str) -> None:
            try:
                self[name].run(on_prediction)
            except Exception as error:
                if error is not self._runtime.error:
                    self._record_failure(name, error)

        with (
            self._view or nullcontext(),
            closing(self._runtime),
            ThreadPoolExecutor(len(self.settings), "stream-space") as executor,
        ):
            try:
                list(executor.map(run_pipeline, self))
            except BaseException:
                self.stop()
                raise
        if self._runtime.error:
            raise self._runtime.error
        if names := [name for name in self.settings if name in self.errors]:
            message = f"{len(names)} of {len(self.settings)} sources failed: {', '.join(names)}."
            raise IncompleteError(message, self) from self.errors[names[0]]

    def _record_failure(self, name: str, error: Exception) -> None:
        self.errors[name] = error
        is_expected = isinstance(error, StreamSpaceError | OSError)
        log.error("Source %s failed: %s", name, error if is_expected else repr(error))

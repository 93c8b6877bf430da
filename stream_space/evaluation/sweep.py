"""Run trials. The data is read once for many cases, and each case is preprocessed once for all methods."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import batched
from operator import attrgetter
from queue import ShutDown
from typing import Any

from stream_space.core.errors import StreamSpaceError
from stream_space.core.events import Recording
from stream_space.core.settings import ProgressCallback
from stream_space.corruptions import corrupt
from stream_space.evaluation.settings import FROZEN, Case, EvaluateSettings
from stream_space.evaluation.trials import Trial
from stream_space.inference.batches import submit_requests
from stream_space.inference.executors.local import count_available_cores
from stream_space.inference.predictor import choose_device
from stream_space.inference.requests import InferenceResponse
from stream_space.inference.spec import PredictorSpec
from stream_space.models.model import Model
from stream_space.pipeline.blocking import run_until_done
from stream_space.pipeline.queues import StageThreads
from stream_space.pipeline.runtime import InferenceRuntime, Workload
from stream_space.pipeline.scheduler import SchedulerClient
from stream_space.pipeline.sinks.base import Interrupted, Run
from stream_space.pipeline.sinks.metrics import Scorer
from stream_space.pipeline.sinks.store import StoreSink
from stream_space.pipeline.stages import Postprocessor, preprocess_windows
from stream_space.sources.base import Source, SourceStatistics
from stream_space.sources.factory import open_from_settings
from stream_space.windows import Window

MAX_CONCURRENT_CASES = 16
COMMIT_INTERVAL_S = 10

type CaseTrials = list[Trial]
"""The trials with one case and seed: one for each method."""
type Configuration = tuple[PredictorSpec, bool]
"""An engine, and whether its input is conditioned. Methods with the same configuration run once."""
type Clients = dict[Configuration, SchedulerClient]


class Sweep:
    def __init__(
        self,
        settings: EvaluateSettings,
        model: Model,
        frozen_accuracy: dict[tuple[Case, int], float],
        progress: ProgressCallback,
    ) -> None:
        """`frozen_accuracy`, by case and seed, is filled in as the frozen model runs."""
        self._settings, self._model = settings, model
        self._frozen_accuracy, self._progress = frozen_accuracy, progress
        self._is_continual = settings.protocol == "continual"
        self._sources: list[Source] = []
        self._errors: list[Exception] = []

    def run_trials(self, cases_by_seed: list[list[CaseTrials]]) -> None:
        """Run every trial. The first error, or Ctrl-C, stops them all."""
        # A pass reads the data once. Continual cases follow one another; other cases run concurrently.
        max_cases = self._choose_max_concurrent_cases()
        pass_size = 1 if self._is_continual else min(max(map(len, cases_by_seed)), max_cases)
        passes = [[*batched(cases, pass_size)] for cases in cases_by_seed]
        sequences = passes if self._is_continual else [[item] for items in passes for item in items]
        self._pass_count = sum(map(len, sequences))
        concurrency = min(len(sequences), max_cases // pass_size)
        specs = [trial.spec for cases in cases_by_seed for case in cases for trial in case]
        workload = Workload(specs, 0, concurrency * pass_size, has_many_recordings=True, is_sweep=True)

        def run_sequences() -> None:
            with self._threads, ThreadPoolExecutor(concurrency, "stream-space") as executor:
                for sequence in sequences:
                    executor.submit(self._call_or_cancel, partial(self._run_passes, sequence))
            if self._errors:
                raise self._errors[0]

        with closing(InferenceRuntime(self._model, self._settings, workload)) as self._runtime:
            self._threads = StageThreads(self._runtime.cancel_clients)
            run_until_done(run_sequences, self._threads.cancel)

    def _choose_max_concurrent_cases(self) -> int:
        """An interruption loses the cases in progress, so a CPU runs only enough to keep its cores busy."""
        settings = self._settings
        if settings.scheduler or choose_device(settings.device).type != "cpu":
            return MAX_CONCURRENT_CASES
        return min(2 * (settings.workers or count_available_cores()), MAX_CONCURRENT_CASES)

    def _call_or_cancel(self, function: Callable[[], object]) -> None:
        try:
            with suppress(ShutDown, Interrupted):
                function()
        except Exception as error:
            self._errors.append(error)
            self._threads.cancel()

    def _run_passes(self, passes: list[tuple[CaseTrials, ...]]) -> None:
        """Run `passes` in order. A later pass continues the adapters' states of the first."""
        clients = [self._open_clients(trials) for trials in passes[0]]
        for cases in passes:
            self._sources.append(source := open_from_settings(cases[0][0].run))
            copies = self._threads.broadcast_recordings(source, len(cases))
            with ThreadPoolExecutor(len(cases), "stream-space") as executor:
                for index, trials in enumerate(cases):
                    tally = None if index else source.tally  # an incident counts once
                    futures = self._submit_windows(trials, copies[index], clients[index], tally)
                    executor.submit(self._call_or_cancel, partial(self._store_case, trials, source, futures))
        for case_clients in clients:
            for client in case_clients.values():
                client.close()

    def _open_clients(self, trials: CaseTrials) -> Clients:
        return {
            key: self._runtime.open_client(key[0]) for key in dict.fromkeys(map(_get_configuration, trials))
        }

    def _submit_windows(
        self,
        trials: CaseTrials,
        recordings: Iterable[Recording],
        clients: Clients,
        tally: SourceStatistics | None,
    ) -> Iterator[tuple[Window, dict[Configuration, Future[InferenceResponse]]]]:
        run = max((trial.run for trial in trials), key=attrgetter("condition"))
        corrupted = (corrupt(recording, run.corrupt, run.seed) for recording in recordings)
        windows = preprocess_windows(
            corrupted, self._model.settings, run, tally, self._runtime.compute_inputs
        )
        for batch in batched(windows, self._settings.batch_size or 1):
            futures = {}
            for (spec, condition), client in clients.items():
                requests = [
                    request if condition or request.frames is None else request._replace(frames=window.frames)
                    for window, request in batch
                ]
                futures[spec, condition] = submit_requests(client.submit_request, requests, spec.is_batched)
            for index, (window, _) in enumerate(batch):
                yield window, {configuration: futures[configuration][index] for configuration in clients}

    def _store_case(
        self,
        trials: CaseTrials,
        source: Source,
        windows: Iterator[tuple[Window, dict[Configuration, Future[InferenceResponse]]]],
    ) -> None:
        title, seed = " ".join(map(str, trials[0].case)) or "clean", trials[0].run.seed
        stages = {
            trial: (_get_configuration(trial), Postprocessor(self._model.settings, trial.run))
            for trial in trials
        }
        frozen_scorer, has_labels = Scorer(self._model.settings.segment_rule.background_class), False
        with ExitStack() as stack:
            windows = self._threads.prefetch(windows, self._runtime.lookahead)
            sinks = {
                trial: stack.enter_context(self._create_sink(trial)) for trial in trials if trial.run.out
            }
            for trial, sink in sinks.items():
                sink.start(Run(self._model, source, self._runtime.resolve_defaults(trial.spec)))
            try:
                for window, futures in windows:
                    for trial, (configuration, postprocess) in stages.items():
                        prediction = postprocess(window, futures[configuration].result())
                        has_labels |= prediction.label >= 0
                        if trial in sinks:
                            sinks[trial].add(prediction)
                        if trial.method.adapter == FROZEN:
                            frozen_scorer.add(prediction)
                    self._progress(title, sum(s.fraction_read or 0 for s in self._sources) / self._pass_count)
            except ShutDown:
                raise Interrupted from None
            if not has_labels:
                raise StreamSpaceError(
                    f"No window of {trials[0].run.source} is labelled with one of the model's classes "
                    f"({', '.join(self._model.settings.class_names)}). "
                    "Check --model, the directory names and the label files."
                )
            if (accuracy := frozen_scorer.score().accuracy) is not None:
                self._frozen_accuracy[trials[0].case, seed] = accuracy

    def _create_sink(self, trial: Trial) -> StoreSink:
        def get_attributes() -> dict[str, Any]:
            frozen_accuracy = self._frozen_accuracy.get((trial.case, trial.run.seed))
            return {"evaluation": trial.metadata | {"frozen_accuracy": frozen_accuracy}}

        return StoreSink(trial.run, get_attributes, COMMIT_INTERVAL_S)


def _get_configuration(trial: Trial) -> Configuration:
    return trial.spec, trial.run.condition

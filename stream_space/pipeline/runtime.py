"""What all the streams of a run or sweep use together, and how it is distributed over the cores."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import torch

from stream_space.conditioning import network_inputs
from stream_space.inference.engine import MAX_GPU_BATCH_SIZE
from stream_space.inference.executors.base import InferenceExecutor
from stream_space.inference.executors.local import InProcessExecutor, ProcessExecutor, count_available_cores
from stream_space.inference.predictor import choose_device
from stream_space.inference.spec import PredictorSpec
from stream_space.inference.threads import use_one_blas_thread, use_one_torch_thread
from stream_space.models.convlstm.network import ConvLSTM
from stream_space.models.model import Model
from stream_space.pipeline.preprocessing_pool import PreprocessingPool
from stream_space.pipeline.scheduler import BatchScheduler, SchedulerClient
from stream_space.pipeline.semaphore import FairSemaphore
from stream_space.pipeline.settings import PredictSettings
from stream_space.pipeline.stages import MIN_QUEUED_WINDOWS, InputFunction

MAX_INFERENCE_THREADS = 8
CPU_TASK_SIZE = 8
"""The number of streams in one message to a worker that runs them one after another."""
MAX_DEFAULT_WORKERS = 16
"""One process reads for them all, and cannot feed many more."""
RESERVED_CORES = 4
"""With more cores than this, the main process is the bottleneck, so it delegates whatever it can."""
QUEUED_BYTES_PER_BATCH, MAX_QUEUED_WINDOWS_PER_BATCH = 32 << 20, 256
"""How far replays read ahead to find independent streams, for each batch that can run at once."""


class Workload(NamedTuple):
    specs: Sequence[PredictorSpec]
    real_time_count: int
    """The number of live or paced sources."""
    replay_count: int
    """The number of sources, or a sweep's cases, that are read as fast as possible."""
    has_many_recordings: bool
    """Whether a source offers several independent streams at once."""
    is_sweep: bool = False


class InferenceRuntime:
    """The model, a scheduler with its executors, and any preprocessing processes. Close it after use."""

    def __init__(self, model: Model, settings: PredictSettings, workload: Workload) -> None:
        self.model, self._settings, self._workload = model, settings, workload
        self._adapters = {spec: spec.make_adapter(model) for spec in workload.specs}
        self._stateful_specs = {
            spec
            for spec, adapter in self._adapters.items()
            if model.settings.carries_state or (adapter and adapter.initial_state())
        }
        self._device = None if settings.scheduler else choose_device(settings.device)
        self._is_cpu = self._device == torch.device("cpu")
        self._source_count = workload.real_time_count + workload.replay_count
        self._core_count = count_available_cores()
        # A ConvLSTM's kernels parallelize only over a batch's windows and views, and one source is not
        # batched. In a sweep, one thread makes the results the same as a worker's.
        self._uses_one_thread = workload.is_sweep or (
            self._source_count == 1
            and isinstance(model.network, ConvLSTM)
            and all(getattr(adapter, "views", 1) <= 2 for adapter in self._adapters.values())
        )
        with ExitStack() as stack:
            stack.enter_context(use_one_blas_thread())
            if self._uses_one_thread:
                stack.enter_context(use_one_torch_thread())
            spec_groups = self._group_specs()
            # Windows that fall due together are conditioned before their batches form, so those are large.
            # Each further scheduler adds a slot, so that slow adapters never hold them all.
            cores = FairSemaphore(max(2, self._core_count) + len(spec_groups) - 1)
            self.compute_inputs: InputFunction = partial(network_inputs, lock=cores)
            self.preprocessor_count = self._choose_preprocessor_count()
            if self.preprocessor_count:
                pool = PreprocessingPool(self.preprocessor_count, self._source_count)
                self.compute_inputs = stack.enter_context(closing(pool)).compute_inputs
            self._schedulers: dict[PredictorSpec, BatchScheduler] = {}
            self._concurrency = 0
            for specs in spec_groups:
                executors = [stack.enter_context(closing(item)) for item in self._create_executors(specs)]
                uses_cores = self._is_cpu and isinstance(executors[0], InProcessExecutor)
                scheduler = BatchScheduler(executors, cores if uses_cores else None)
                self._schedulers |= dict.fromkeys(specs, stack.enter_context(closing(scheduler)))
                self._concurrency += sum(executor.concurrency for executor in executors)
            self._stack = stack.pop_all()

    @property
    def has_core_per_source(self) -> bool:
        """If not, a source reads and conditions on one thread, since a second would only add switches."""
        return self._source_count <= self._core_count

    @property
    def lookahead(self) -> int:
        """How many windows a replay with independent streams may queue."""
        window_bytes = 4 * math.prod(self.model.settings.framing.shape)
        per_batch = min(QUEUED_BYTES_PER_BATCH // window_bytes, MAX_QUEUED_WINDOWS_PER_BATCH)
        return max(MIN_QUEUED_WINDOWS, per_batch * self._concurrency // self._source_count)

    def open_client(self, spec: PredictorSpec, is_real_time: bool = False) -> SchedulerClient:
        return self._schedulers[spec].open_client(spec, spec in self._stateful_specs, is_real_time)

    def cancel_clients(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.cancel_clients()

    def resolve_defaults(self, spec: PredictorSpec) -> dict[str, Any]:
        """Return the `device`, `learning_rate` and `views` that are in effect for `spec`."""
        values = {name: getattr(self._adapters[spec], name, None) for name in ("learning_rate", "views")}
        return {"device": str(self._device or "cluster")} | values

    def close(self) -> None:
        self._stack.close()

    def _choose_preprocessor_count(self) -> int:
        """One process preprocesses about as many windows as 8 live sources give, or 4 cores predict."""
        replays_per_process = 4 if self._is_cpu else 1
        demand = self._workload.real_time_count / 8 + self._workload.replay_count / replays_per_process
        count = min(math.ceil(demand), self._core_count - RESERVED_CORES, MAX_DEFAULT_WORKERS)
        return count if count > 1 and self._settings.workers != 1 else 0

    def _group_specs(self) -> list[list[PredictorSpec]]:
        """Return each scheduler's specs. With its own scheduler, a slow adapter delays no other's windows."""
        specs, settings = [*self._adapters], self._settings
        is_shared = self._workload.is_sweep or settings.scheduler or (settings.workers or 1) > 1
        return [specs] if is_shared else [[spec] for spec in specs]

    def _create_executors(self, specs: list[PredictorSpec]) -> Iterator[InferenceExecutor]:
        if not self._device:
            from stream_space.inference.executors.remote import DaskExecutor

            yield DaskExecutor(self.model, specs, CPU_TASK_SIZE, self._settings.scheduler or "")
            return
        stream_count = MAX_GPU_BATCH_SIZE if self._workload.has_many_recordings else self._source_count
        task_size = batch_size = min(stream_count, MAX_GPU_BATCH_SIZE)
        if self._device.type == "cpu":
            # Batches depend on timing and change the rounding, but one source or a sweep must repeat exactly.
            task_size, batch_size = CPU_TASK_SIZE, 1 if self._workload.is_sweep else self._source_count
        thread_count, process_count = self._choose_executor_counts(self._device, stream_count)
        for _ in range(process_count):  # first, so that they start while this process builds its engines
            yield ProcessExecutor(self.model, specs, task_size)
        for _ in range(thread_count):
            yield InProcessExecutor(self.model, specs, batch_size)

    def _choose_executor_counts(self, device: torch.device, stream_count: int) -> tuple[int, int]:
        """Return the numbers of inference threads in this process and of worker processes."""
        is_cpu, is_sweep = device.type == "cpu", self._workload.is_sweep
        if self._settings.workers:
            process_count = self._settings.workers
        elif not is_cpu:
            uses_all_gpus = is_sweep and self._core_count > 1 and device == torch.device("cuda")
            process_count = torch.cuda.device_count() if uses_all_gpus else 1
        elif not is_sweep:
            thread_count = min(stream_count, self._core_count, MAX_INFERENCE_THREADS)
            return thread_count if self._uses_one_thread else 1, 0
        elif self._core_count <= RESERVED_CORES:
            return 1, self._core_count - 1
        else:
            process_count = min(self._core_count, MAX_DEFAULT_WORKERS)
        return (0, process_count) if process_count > 1 else (1, 0)

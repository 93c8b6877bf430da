"""Run a batched tensor function on host arrays: eagerly, or as CUDA graphs of a few padded batch sizes."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

log = logging.getLogger(__name__)

GRAPH_BATCH_SIZES = (1, 4, 16, 64)
CHECK_COUNT = 2
"""The number of batches on which a new graph must equal eager execution."""
ALIGNMENT_BYTES = 512
"""That of PyTorch's CUDA allocator. Kernels choose vector widths, and so summation orders, by alignment."""

type Row = Sequence[NDArray[Any]]
"""One window's arguments."""
type Arrays = dict[str, NDArray[Any]]
type BatchFunction = Callable[..., dict[str, Tensor]]
"""Every argument and result has the batch as its first axis, and its rows are independent."""
type Runner = Callable[[Sequence[Row]], Arrays]

_cudnn_lock = threading.RLock()


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Make cuDNN sum gradients in a fixed order. Unlike `cudnn.flags`, this leaves TF32 as it is set.

    The flags are global, and so is the lock. It also keeps two threads from capturing graphs at once.
    """
    cudnn = torch.backends.cudnn
    with _cudnn_lock:
        previous = cudnn.deterministic, cudnn.benchmark
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = previous


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection may destroy a discarded engine's graphs, which invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class EagerRunner:
    def __init__(self, function: BatchFunction, device: torch.device) -> None:
        self.function, self.device = function, device

    def __call__(self, rows: Sequence[Row]) -> Arrays:
        arguments = [torch.from_numpy(np.array(column)).to(self.device) for column in zip(*rows, strict=True)]
        with use_deterministic_cudnn() if self.device.type == "cuda" else nullcontext():
            return {name: tensor.numpy(force=True) for name, tensor in self.function(*arguments).items()}


class PackedBuffer:
    """One block of host memory for several tensors, so that they cross to or from the GPU in one transfer."""

    def __init__(self, examples: Sequence[Tensor], alignment: int, is_pinned: bool) -> None:
        sizes = [-(-example.nbytes // alignment) * alignment for example in examples]
        self._layout = [
            (offset, offset + example.nbytes, example.dtype, example.shape)
            for offset, example in zip(accumulate(sizes, initial=0), examples, strict=False)
        ]
        self.data = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=is_pinned)
        self.arrays = [tensor.numpy() for tensor in self.unpack_tensors(self.data)]

    def unpack_tensors(self, data: Tensor) -> list[Tensor]:
        """Return views of `data`, which is `self.data` or its copy on a device."""
        return [data[start:end].view(dtype).view(shape) for start, end, dtype, shape in self._layout]


class StaticBatch:
    """`function` at one batch size, between fixed host buffers: the work that a CUDA graph captures."""

    def __init__(self, function: BatchFunction, device: torch.device, example: Sequence[Row]) -> None:
        self.function, self.device, is_pinned = function, device, device.type == "cuda"
        arguments = [torch.from_numpy(np.array(column)) for column in zip(*example, strict=True)]
        self.inputs = PackedBuffer(arguments, ALIGNMENT_BYTES, is_pinned)
        self.write_rows(example)
        results = self._call_function()  # also sets up what a capture cannot, such as library workspaces
        # The widest types come first, so that each is aligned with no padding.
        self.names = sorted(results, key=lambda name: -results[name].itemsize)
        self.outputs = PackedBuffer([results[name] for name in self.names], 1, is_pinned)

    def write_rows(self, rows: Sequence[Row]) -> None:
        """The remaining rows keep earlier windows, which serve as padding."""
        for array, column in zip(self.inputs.arrays, zip(*rows, strict=True), strict=True):
            for index, value in enumerate(column):
                array[index] = value

    def enqueue_work(self) -> None:
        results = self._call_function()
        tensors = (results[name].detach().contiguous() for name in self.names)
        parts = [tensor.as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in tensors]
        self.outputs.data.copy_(torch.cat(parts), non_blocking=True)

    def read_rows(self, row_count: int) -> Arrays:
        arrays = zip(self.names, self.outputs.arrays, strict=True)
        return {name: array[:row_count].copy() for name, array in arrays}

    def _call_function(self) -> dict[str, Tensor]:
        return self.function(*self.inputs.unpack_tensors(self.inputs.data.to(self.device, non_blocking=True)))


def capture_graph(
    function: BatchFunction, device: torch.device, example: Sequence[Row]
) -> tuple[StaticBatch, Callable[[], None]]:
    """Return the buffers for batches like `example`, and a function that replays their graph and waits."""
    with use_deterministic_cudnn(), _pause_garbage_collection(), torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            batch = StaticBatch(function, device, example)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            batch.enqueue_work()

    def replay_graph() -> None:
        graph.replay()
        torch.cuda.current_stream(device).synchronize()

    return batch, replay_graph


class CudaGraphRunner:
    """Both transfers are part of each graph, so a call is one launch and one wait."""

    def __init__(self, function: BatchFunction, device: torch.device, example: Sequence[Row]) -> None:
        sizes = [size for size in GRAPH_BATCH_SIZES if size < len(example)] + [len(example)]
        self.graphs = {size: capture_graph(function, device, example[:size]) for size in sizes}

    def __call__(self, rows: Sequence[Row]) -> Arrays:
        batch, replay_graph = self.graphs[min(size for size in self.graphs if size >= len(rows))]
        batch.write_rows(rows)
        replay_graph()
        return batch.read_rows(len(rows))


def build_runner(
    function: BatchFunction, sample_row: Callable[[], Row], device: torch.device, max_batch_size: int
) -> Runner:
    """Return the fastest runner whose results equal eager execution's, with its one-off costs paid."""
    eager = EagerRunner(function, device)
    eager([sample_row() for _ in range(max_batch_size)])  # compiles the kernels, and allocates their memory
    if device.type != "cuda":
        return eager
    try:
        runner = CudaGraphRunner(function, device, [sample_row() for _ in range(max_batch_size)])
        # Checked on other inputs than it was captured on, so a graph that ignores its inputs fails.
        differing: set[str] = set()
        for size in [*runner.graphs] * CHECK_COUNT:
            rows = [sample_row() for _ in range(size)]
            actual = runner(rows)
            for name, expected in eager(rows).items():
                if not np.allclose(actual[name], expected, 1e-3, 1e-4, equal_nan=True):
                    differing.add(name)
    except RuntimeError as error:
        log.warning("The CUDA graph could not be captured (%s), so eager CUDA is used.", error)
        return eager
    if differing:
        log.warning(
            "The CUDA graph differs from eager CUDA in %s, so it is not used.", ", ".join(sorted(differing))
        )
        return eager
    return runner

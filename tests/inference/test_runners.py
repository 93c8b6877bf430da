import gc
from itertools import count
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from stream_space import Model
from stream_space.inference import runners
from stream_space.inference.requests import InferenceRequest, StreamState
from stream_space.inference.spec import PredictorSpec

CPU = torch.device("cpu")


@pytest.fixture(params=["mock", "cuda"])
def gpu(request, monkeypatch):
    """A CUDA device; or a mock, whose graphs use the same buffers and run again on the CPU at each replay."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    eager_class = runners.EagerRunner
    monkeypatch.setattr(runners, "EagerRunner", lambda function, _: eager_class(function, CPU))
    monkeypatch.setattr(runners, "capture_graph", capture_mock_graph)
    return torch.device("cuda")


def capture_mock_graph(function, _device, example):
    batch = runners.StaticBatch(function, CPU, example)
    return batch, batch.enqueue_work


def sample_row(rng=np.random.default_rng(0)):  # noqa: B008
    return [rng.random((3, 5), np.float32), np.array(rng.integers(2**40)), rng.random(3) < 0.5]


def test_padded_batches_of_mixed_types_equal_eager_execution(gpu):
    def compute_outputs(values, integer, mask):
        return {"flag": mask[:, 0], "transposed": 2 * values.mT, "integer": integer + 1}

    runner = runners.build_runner(compute_outputs, sample_row, gpu, max_batch_size=7)
    assert [*runner.graphs] == [1, 4, 7]
    batches = [[sample_row() for _ in range(size)] for size in (7, 1, 2, 4, 5)]
    for rows, actual in zip(batches, [*map(runner, batches)], strict=True):
        np.testing.assert_equal(actual, runners.EagerRunner(compute_outputs, gpu)(rows))


def test_eager_execution_replaces_a_graph_that_differs(gpu, caplog):
    calls = count()
    runner = runners.build_runner(lambda x, *_: {"y": x * next(calls), "x": x}, sample_row, gpu, 2)
    assert not isinstance(runner, runners.CudaGraphRunner)
    assert "differs from eager CUDA in y," in caplog.text


def test_eager_execution_replaces_a_graph_that_cannot_be_captured(cuda, caplog):
    runner = runners.build_runner(lambda x, *_: {"y": x * x.sum().item()}, sample_row, cuda, 1)
    assert "could not be captured" in caplog.text
    assert runner([[np.ones(4, np.float32)]])["y"].tolist() == [[4] * 4]


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    for name in ("device", "Stream", "current_stream", "stream", "CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    enabled_flags = []

    def compute_outputs(values, *_):
        enabled_flags.append(gc.isenabled())
        return {"values": values}

    runners.capture_graph(compute_outputs, CPU, [sample_row()])
    assert enabled_flags == [False, False] and gc.isenabled()


def test_an_engine_gives_the_same_results_through_padded_buffers(monkeypatch):
    model = Model.load()  # which carries its state, and reads the mirror image
    expected_engine = PredictorSpec(device="cpu").build_engine(model, 4)
    monkeypatch.setattr(runners, "capture_graph", capture_mock_graph)
    monkeypatch.setattr(
        "stream_space.inference.engine.build_runner",
        lambda function, sample, *_: runners.CudaGraphRunner(function, CPU, [sample() for _ in range(4)]),
    )
    frames = np.random.default_rng(0).poisson(0.5, (6, *model.settings.framing.shape)).astype(np.float32)
    requests = [InferenceRequest(window, 0, (0, 0), False, overlap=0.8) for window in frames]
    actual, expected = (
        [
            response.result.probabilities
            for response in engine.predict_batch(requests, 2 * [StreamState() for _ in range(3)])
        ]
        for engine in (PredictorSpec(device="cpu").build_engine(model, 4), expected_engine)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_deterministic_mode_keeps_the_tf32_setting(allow_tf32, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", allow_tf32)
    with runners.use_deterministic_cudnn():
        assert (cudnn.deterministic, cudnn.allow_tf32) == (True, allow_tf32)
    assert (cudnn.deterministic, cudnn.allow_tf32) == (False, allow_tf32)

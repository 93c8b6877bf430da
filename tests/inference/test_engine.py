import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn

from stream_space import Model, Outcome, open_source
from stream_space.conditioning import network_inputs
from stream_space.inference.requests import InferenceRequest, StreamState
from stream_space.inference.spec import PredictorSpec


@pytest.fixture
def model(make_untrained_model):
    """Its prototypes are the features of windows like the tests', so that the adapters' gates open."""
    model = make_untrained_model(bins=4)
    frames = torch.from_numpy(np.stack([make_frames(model, index, 0) for index in range(3)]))
    model.network.signatures = model.network(frames).compute_features().detach()
    options = {name: {"unfamiliar": 0} for name in ("space", "prototypes")}
    return Model(model.settings.model_copy(update={"adapter_options": options}), model.network)


def make_frames(model, class_index, seed):
    shape = model.settings.framing.shape
    rates = np.random.default_rng(class_index).exponential(1, shape) ** 2
    return (np.random.default_rng(seed).poisson(20 * rates) / 40).astype(np.float32)


def make_stream(model, seed, length=8):
    """Requests of every kind, in an order that depends on `seed`."""
    rng = np.random.default_rng(seed)
    return [
        InferenceRequest(
            None if rng.random() < 0.1 else make_frames(model, rng.integers(3), rng.integers(99)),
            seed,
            (0, number),
            reset_state=rng.random() < 0.1,
            overlap=0.8 * (rng.random() < 0.7),
            skip_adaptation=rng.random() < 0.1,
            skip_window=rng.random() < 0.1,
        )
        for number in range(length)
    ]


def predict_alone(engine, stream):
    state = StreamState()
    return [engine.predict_batch([request], [state])[0].result for request in stream], state


def predict_together(engine, streams):
    states = [StreamState() for _ in streams]
    rounds = [engine.predict_batch(requests, states) for requests in zip(*streams, strict=True)]
    return [[response.result for response in stream] for stream in zip(*rounds, strict=True)], states


def assert_results_close(actual, expected):
    for actual_result, expected_result in zip(actual, expected, strict=True):
        for actual_field, expected_field in zip(
            astuple(actual_result), astuple(expected_result), strict=True
        ):
            np.testing.assert_allclose(actual_field, expected_field, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("adapter", "views"),
    [
        ("space", None),
        ("space", 3),
        ("prototypes", 2),
        ("mean", None),
        ("views", 2),
        ("none", None),
        ("tent", 2),
    ],
)
def test_a_stream_in_a_batch_equals_the_stream_alone(model, adapter, views):
    engine = PredictorSpec(adapter, views, device="cpu").build_engine(model, max_batch_size=4)
    assert engine.max_batch_size == (1 if adapter == "tent" else 4)
    streams = [make_stream(model, seed) for seed in range(6)]
    results, states = predict_together(engine, streams)
    for stream, actual, state in zip(streams, results, states, strict=True):
        expected, expected_state = predict_alone(engine, stream)
        assert_results_close(actual, expected)
        torch.testing.assert_close(state.arrays, expected_state.arrays, rtol=1e-2, atol=1e-3)
    outcomes = {result.outcome for stream in results for result in stream}
    assert outcomes >= {
        Outcome.IDLE,
        Outcome.WINDOW_SKIPPED,
        Outcome.ADAPTED if engine.adapter else Outcome.FROZEN,
    }
    assert adapter != "space" or sum(state.arrays["transform"].any() for state in states) > 2


def test_the_static_shapes_that_a_gpu_uses_give_the_same_results(model, monkeypatch):
    engine = PredictorSpec(device="cpu").build_engine(model, max_batch_size=4)
    streams = [make_stream(model, seed, length=4) for seed in range(4)]
    states = [engine.make_initial_state() for _ in streams]
    for state in states:  # away from the identity, where the warp's gradient is discontinuous
        state.arrays["transform"][:4] = 0.1
    for requests in zip(*streams, strict=True):
        requests = [request._replace(reset_state=False) for request in requests]
        gpu_states = [StreamState(state.arrays) for state in states]
        expected = engine.predict_batch(requests, states)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            actual = engine.predict_batch(requests, gpu_states)
        assert_results_close(*([response.result for response in batch] for batch in (actual, expected)))
        for gpu_state, state in zip(gpu_states, states, strict=True):
            torch.testing.assert_close(gpu_state.arrays, state.arrays, rtol=1e-2, atol=1e-3)
    assert any(state.arrays["exp_avg"].any() for state in states)


def test_a_backbone_counts_spikes_and_operations_for_each_window(make_untrained_model):
    model = make_untrained_model("resnet11", bins=3, width=0.25)
    engine = PredictorSpec("none", device="cpu").build_engine(model, max_batch_size=3)
    streams = [[InferenceRequest(make_frames(model, index, 0), 0, (0, 0), True)] for index in range(3)]
    for stream, actual in zip(streams, predict_together(engine, streams)[0], strict=True):
        assert actual[0].synaptic_operations.all()
        assert_results_close(actual, predict_alone(engine, stream)[0])


@pytest.mark.parametrize("adapter", ["space", "none"])
def test_requests_with_one_state_take_effect_in_order_on_any_engine(model, adapter):
    first, second = (PredictorSpec(adapter, device="cpu").build_engine(model, 8) for _ in range(2))
    stream, state = make_stream(model, 1, length=20), StreamState()
    responses = first.predict_batch(stream[:13], [state] * 13)
    responses += second.predict_batch(stream[13:], [pickle.loads(pickle.dumps(state))] * 7)
    assert_results_close([response.result for response in responses], predict_alone(first, stream)[0])


def test_a_stream_that_is_not_finite_affects_no_other(model, device):
    engine = PredictorSpec(device=str(device)).build_engine(model, max_batch_size=2)
    request = InferenceRequest(make_frames(model, 0, 0), 0, (0, 0), False)
    broken = engine.make_initial_state()
    broken.arrays["transform"][:] = np.nan
    expected = engine.predict_batch([request] * 2, [StreamState(), StreamState()])[1].result
    failed, actual = engine.predict_batch([request] * 2, [broken, StreamState()])
    assert (failed.result.outcome, actual.result.outcome) == (Outcome.STEP_NOT_FINITE, Outcome.ADAPTED)
    assert_results_close([actual.result], [expected])
    assert not broken.arrays["evidence"].any()


def wrap_user_module():
    from norse.torch import LIF, LIFParameters, Lift, SequentialState

    neurons = LIF(LIFParameters(v_th=torch.tensor(0.1)))
    module = SequentialState(Lift(nn.Conv2d(2, 4, 3)), neurons, nn.Flatten(-3), nn.Linear(4 * 6 * 6, 3))
    framing = {"window_ms": 300, "bins": 3, "size": 8, "typical_events": 100}
    return Model.from_module(module, spiking=["1"], classifier="3", class_names="abc", **framing)


@pytest.mark.parametrize("is_user_module", [False, True])
def test_threads_can_use_one_model_with_any_adapters(model, is_user_module):
    model = wrap_user_module() if is_user_module else model
    stream, digest = make_stream(model, 0), model.sha256

    def predict_stream(adapter):
        engine = PredictorSpec(adapter, 2, 0.1, device="cpu").build_engine(model)
        assert model.sha256 == digest
        return predict_alone(engine, stream)[0]

    adapters = ["memo", "tent", "space-paper", "space"]
    with ThreadPoolExecutor(len(adapters)) as pool:
        results = [*pool.map(predict_stream, adapters)]
    for adapter, actual in zip(adapters, results, strict=True):
        assert_results_close(actual, predict_stream(adapter))
    assert model.sha256 == digest


def test_batched_streams_on_a_gpu_agree_with_the_cpu(cuda, caplog):
    """Rounding flips a few spikes, and the state carries that on, so they agree only on the whole."""
    model, recording = Model.load(), next(iter(open_source("simulate:?seconds=1&rest=0.7", duration=12)))
    inputs = network_inputs(recording, model.settings.framing, 100_000, model.settings.typical_events)
    frames = [frames for _, frames in inputs if frames is not None]
    requests = [InferenceRequest(window, 0, (0, 0), False, 0.8) for window in frames]
    streams = [requests[start:] + requests[:start] for start in (0, 10, 20)]
    engines = [PredictorSpec(device=name).build_engine(model, 4) for name in ("cpu", "cuda")]
    (expected, _), (actual, states) = (predict_together(engine, streams) for engine in engines)
    assert "CUDA graph" not in caplog.text
    pairs = [*zip(np.ravel(expected), np.ravel(actual), strict=True)]
    assert np.mean([on_cpu.prediction == on_gpu.prediction for on_cpu, on_gpu in pairs]) > 0.9
    operations = np.sum([[result.synaptic_operations for result in pair] for pair in pairs], axis=0)
    np.testing.assert_allclose(*operations, rtol=0.03)
    assert all(np.abs(state.arrays["transform"]).max() > 0.01 for state in states)
    for state, repeated in zip(states, predict_together(engines[1], streams)[1], strict=True):
        np.testing.assert_equal(state.arrays, repeated.arrays)

"""The default adapter, and the prototypes that it builds on, on simulated gestures."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stream_space import Model, Outcome, open_source
from stream_space.adapters import make_adapter
from stream_space.adapters.input_transform import PARAMETERS, InputTransform
from stream_space.adapters.views import make_affine_matrices, warp_frames
from stream_space.conditioning import network_inputs
from stream_space.inference.predictor import Predictor
from stream_space.inference.requests import InferenceRequest
from stream_space.models.convlstm import cpu_kernels
from stream_space.windows.frames import Framing

CPU = torch.device("cpu")
OVERLAP = 0.6
"""For windows that are not consecutive. With a hop of two steps, the network carries no state."""


@pytest.fixture(scope="module")
def model():
    return Model.load()


@pytest.fixture(scope="module")
def gestures(model):
    """Windows of every gesture, one gesture after another, with their classes."""
    settings = model.settings
    recording = next(iter(open_source("simulate:?seconds=1&rest=0.7", seed=4)))
    labelled = [
        (frames, settings.class_names.index(window.span.label))
        for window, frames in network_inputs(recording, settings.framing, 100_000, settings.typical_events)
        if window.span and frames is not None
    ]
    return np.stack([frames for frames, _ in labelled], dtype=np.float32), np.array(
        [label for _, label in labelled]
    )


def make_predictor(model, adapter="space", **options):
    return Predictor(model, make_adapter(adapter, model, **options), CPU)


def predict_stream(predictor, stream, overlap=0.0):
    return [predictor(frames, np.random.default_rng(0), overlap=overlap) for frames in stream]


def rotate_frames(frames, radians):
    matrix = torch.tensor(make_affine_matrices(np.array([radians]), *np.zeros((5, 1))), dtype=torch.float32)
    return warp_frames(torch.from_numpy(frames), matrix.expand(len(frames), 2, 3)).numpy()


def sample_windows(gestures, count):
    indices = np.random.default_rng(0).integers(len(gestures[1]), size=count)
    return gestures[0][indices], gestures[1][indices]


def sample_transform(framing, scale, seed):
    transform = InputTransform(framing, 2.0, CPU)
    noise = torch.randn(len(transform.step_sizes), generator=torch.Generator().manual_seed(seed))
    return transform, transform.clamp_parameters(scale * noise[None])


@pytest.mark.parametrize("polarity", [False, True])
def test_zero_parameters_are_the_identity_transform(polarity):
    framing = Framing(300_000, 5, 16, polarity)
    frames = torch.from_numpy(np.random.default_rng(0).poisson(0.5, framing.shape)).float()
    transform, parameters = sample_transform(framing, 0, 0)
    torch.testing.assert_close(transform(frames[None], parameters)[0], frames, atol=1e-4, rtol=1e-4)
    assert not transform(0 * frames[None], sample_transform(framing, 1, 0)[1]).any()


@pytest.mark.parametrize("polarity", [False, True])
def test_the_last_bins_alone_use_their_own_parameters(polarity):
    framing = Framing(300_000, 5, 16, polarity)
    frames = torch.from_numpy(np.random.default_rng(0).poisson(0.5, framing.shape)).float()[None]
    frames[:, :2] = 0
    transform, parameters = sample_transform(framing, 0.2, 0)
    parameters[:, -25:-15] = 0  # the mixing matrix adds nothing to the empty bins
    torch.testing.assert_close(transform(frames[:, 2:], parameters), transform(frames, parameters)[:, 2:])


@pytest.mark.parametrize("seed", range(20))
def test_no_transform_within_its_bounds_swaps_left_and_right(seed):
    framing = Framing(300_000, 4, 32, False)
    transform, parameters = sample_transform(framing, 100, seed)
    frames = torch.zeros(framing.shape)
    frames[..., 13:19, 6:10] = 1
    image = transform(frames[None], parameters)
    assert (image * torch.arange(32)).sum() / image.sum() < 14.5, "the centre of mass stays on the left"
    # Reversing time has the eigenvalue -1, which is out of reach.
    assert torch.linalg.eigvals(torch.eye(4) + parameters[0, -16:].view(4, 4)).real.min() > 0


def test_the_transform_undoes_a_camera_rotation(model, gestures):
    (frames, labels), predictor = sample_windows(gestures, 400), make_predictor(model)
    rotated, adapter = rotate_frames(frames, 0.6), predictor.adapter
    predict_stream(predictor, rotated)
    parameters = predictor.state["transform"]
    assert -0.6 < parameters[[*PARAMETERS].index("rotation")] < -0.15

    before = torch.from_numpy(rotated[:40])
    views = torch.stack([before, adapter.transform(before, parameters.expand(40, -1))], dim=1)
    similarity = adapter.compute_cosine_similarity(adapter.run_views(views, None)[0])
    similarity_before, similarity_after = similarity[range(40), :, labels[:40]].mean(dim=0)
    assert similarity_after > similarity_before + 0.02


def test_a_harmful_transform_is_reset(model, gestures):
    frames, rotations = sample_windows(gestures, 20)[0], []
    for options in ({}, {"tolerance": 9}):
        predictor = make_predictor(model, **options)
        predictor.state["transform"][:4] = torch.tensor([0.65, 0.35, 0.2, 0.2])
        predict_stream(predictor, frames)
        rotations.append(predictor.state["transform"][0].abs())
    assert rotations[0] < 0.15 and rotations[1] > 0.4


@pytest.mark.parametrize("adapter", ["space", "prototypes"])
def test_wrong_windows_among_one_gesture_update_no_prototype(adapter, model, gestures):
    frames, labels = gestures
    held, outliers = frames[labels == labels[0]], frames[labels == labels[-1]]
    predictor = make_predictor(model, adapter, views=2)
    predict_stream(predictor, [*outliers[:2], *held[:4]] * 8)
    assert not predictor.state["window_counts"].any()
    predict_stream(predictor, sample_windows(gestures, 50)[0])
    assert predictor.state["window_counts"].sum() > 5


def test_unknown_motion_updates_nothing_and_gains_no_confidence(model):
    noise = np.random.default_rng(0).exponential(1, (20, *model.settings.framing.shape)).astype(np.float32)
    noise *= model.settings.typical_events / noise[0].sum()
    predictor = make_predictor(model)
    for adapted, frozen_result in zip(
        predict_stream(predictor, noise), predict_stream(make_predictor(model, "none"), noise), strict=True
    ):
        assert adapted.outcome == Outcome.STEP_REJECTED
        assert adapted.probabilities.max() <= frozen_result.probabilities.max() + 1e-5
    assert not predictor.state["transform"].any() and not predictor.state["window_counts"].any()


def test_whether_there_is_a_gesture_is_left_to_the_unadapted_network(model, gestures):
    frames, labels = gestures
    rule = model.settings.segment_rule.model_copy(
        update={"background_class": model.settings.class_names[labels[0]]}
    )
    model = replace(model, settings=model.settings.model_copy(update={"segment_rule": rule}))
    predictor, frozen = make_predictor(model), make_predictor(model, "none")
    predict_stream(predictor, frames[labels == labels[0]])
    assert predictor.state["transform"].abs().max() < 1e-4
    for adapted, frozen_result in zip(
        predict_stream(predictor, frames[::5]), predict_stream(frozen, frames[::5]), strict=True
    ):
        assert adapted.probabilities[labels[0]] == pytest.approx(
            frozen_result.probabilities[labels[0]], abs=1e-5
        )


def test_a_rate_of_zero_gives_the_prototypes_probabilities(model, gestures):
    frames, _ = sample_windows(gestures, 20)
    unstepped = predict_stream(make_predictor(model, learning_rate=0), frames)
    prototypes = predict_stream(make_predictor(model, "prototypes", views=1), frames)
    assert {result.outcome for result in unstepped} == {Outcome.STEP_REJECTED}
    np.testing.assert_array_equal(
        *([result.probabilities for result in run] for run in (unstepped, prototypes))
    )


def test_the_unadapted_prediction_is_that_of_no_adapter(model, gestures):
    frames = rotate_frames(sample_windows(gestures, 30)[0], 0.6)
    adapted, frozen_result = (
        predict_stream(make_predictor(model, views=3), frames),
        predict_stream(make_predictor(model, "none"), frames),
    )
    assert [result.prediction_unadapted for result in adapted] == [
        result.prediction for result in frozen_result
    ]


def test_overlapping_windows_accumulate_evidence_until_an_idle_one(model, gestures):
    first, second = gestures[0][[0, -1]]
    one, other = (
        result.probabilities for result in predict_stream(make_predictor(model, "none"), [first, second])
    )
    predictor = make_predictor(model, "mean", sharing=0.5)

    def predict_last(*stream):
        requests = [InferenceRequest(frames, 0, (0, n), n == 0, OVERLAP) for n, frames in enumerate(stream)]
        return [predictor.process_request(request) for request in requests][-1].result.probabilities

    np.testing.assert_allclose(predict_last(first, second), (0.3 * one + other) / 1.3, atol=1e-6)
    np.testing.assert_allclose(predict_last(first, None, second), other, atol=1e-6)


def test_only_an_uncertain_window_that_overlaps_no_other_gets_a_second_look(model, gestures):
    frames = gestures[0]
    candidates = np.concatenate([frames[::4], (frames + frames[::-1])[::4] / 2])
    confidences = [
        result.probabilities.max() for result in predict_stream(make_predictor(model, "none"), candidates)
    ]
    confident, uncertain = candidates[np.argmax(confidences)], candidates[np.argmin(confidences)]

    def uses_extra_views(window, overlap):
        both = (
            predict_stream(make_predictor(model, second_look=views), [window], overlap)[0] for views in (0, 6)
        )
        return not np.array_equal(*(result.probabilities for result in both))

    assert (
        uses_extra_views(uncertain, 0)
        and not uses_extra_views(uncertain, 0.8)
        and not uses_extra_views(confident, 0)
    )


def test_a_confident_window_ignores_the_previous_gesture(model, gestures):
    frames, labels = gestures
    confidences = [
        result.probabilities.max() for result in predict_stream(make_predictor(model, "none"), frames)
    ]
    new = np.argmax(confidences * (labels != labels[0]))
    results = predict_stream(make_predictor(model), [*frames[labels == labels[0]], frames[new]], OVERLAP)
    assert results[-1].prediction == labels[new]


def test_warming_up_runs_the_backward_pass_though_the_gate_is_closed(model, monkeypatch):
    calls, backward = [], cpu_kernels.backward
    monkeypatch.setattr(cpu_kernels, "backward", lambda *arrays: calls.append(backward(*arrays)))
    make_predictor(model, unfamiliar=1)
    assert calls


def test_a_network_that_passes_no_gradient_to_its_input_leaves_the_transform_unchanged(
    make_smooth_model, make_windows
):
    model = make_smooth_model(batch_norm=False)
    model.network.register_forward_pre_hook(lambda _, given: ((given[0] > 0).float(), *given[1:]))
    predictor = make_predictor(model, unfamiliar=0)
    assert Outcome.ADAPTED in {result.outcome for result in predict_stream(predictor, make_windows(model, 5))}
    assert not predictor.state["transform"].any()

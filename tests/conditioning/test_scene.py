import numpy as np
import pytest

from stream_space import Model, corrupt
from stream_space.conditioning import Scene
from stream_space.conditioning.inputs import iter_scenes
from stream_space.core.events import concatenate_events, make_events
from stream_space.core.sorting import sort_by_time
from stream_space.windows import windows
from stream_space.windows.frames import Framing

FRAMING = Framing(500_000, 10, 24, polarity=False)
SENSORS = [(128, 128), (34, 34), (346, 260)]


def make_scenes(recording, *corruptions):
    return [Scene.of(window) for window in windows(corrupt(recording, corruptions), FRAMING, 500_000)]


def make_hand_events(event_count, sensor):
    rng = np.random.default_rng(0)
    t = np.linspace(0, 499_999, event_count)
    x, y = 0.3 + t / 5e6 + rng.uniform(0, 0.12, event_count), 0.4 + rng.uniform(0, 0.15, event_count)
    return make_events(t, x * sensor[0], y * sensor[1])


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("noise_hz", [0, 0.02, 0.1, 0.3, 1, 5])
def test_noise_and_a_hot_pixel_are_not_motion(make_recording, sensor, noise_hz):
    hot_pixel = make_events(np.arange(0, 10_000_000, 500), 17, 17)
    scenes = make_scenes(make_recording(hot_pixel, sensor), f"uniform_noise={noise_hz}")
    assert len(scenes) == 20 and not any(scene.is_moving for scene in scenes)


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("is_sweeping", [False, True])
def test_an_edge_that_sweeps_the_whole_image_is_motion_but_a_flash_is_not(
    make_recording, is_sweeping, follow
):
    rng, t = np.random.default_rng(0), np.linspace(0, 499_999, 40_000)
    x, y = rng.integers(48, size=(2, len(t)))
    events = make_events(t, t * 48 // 500_000, y) if is_sweeping else make_events(t**3 / t[-1] ** 2, x, y)
    framing = Model.load().settings.framing if follow else FRAMING
    [scene] = iter_scenes(make_recording(events, (48, 48)), framing, 500_000)
    assert scene.is_moving == is_sweeping


@pytest.mark.parametrize("sensor", SENSORS)
def test_a_hand_is_detected_and_preserved_when_noise_events_outnumber_it(make_recording, sensor):
    event_count = sensor[0] * sensor[1] // 3
    hand = make_hand_events(event_count, sensor)
    [clean] = make_scenes(make_recording(hand, sensor))
    [noisy] = make_scenes(make_recording(hand, sensor), "uniform_noise:3")
    assert clean.is_moving and noisy.is_moving
    assert clean.denoise_frames().sum() == pytest.approx(event_count, rel=0.05)
    assert noisy.window.event_count > 7 * event_count
    assert noisy.denoise_frames().sum() == pytest.approx(event_count, rel=0.25)


def test_conditioning_scales_frames_to_typical_events(make_recording):
    hand = make_hand_events(4000, (128, 128))
    [once], [twice] = (
        make_scenes(make_recording(sort_by_time(concatenate_events([hand] * n)), (128, 128))) for n in (1, 2)
    )
    assert once.conditioned(9000).sum() == pytest.approx(9000)
    np.testing.assert_allclose(once.conditioned(9000), twice.conditioned(9000), rtol=0.1, atol=2)


@pytest.mark.parametrize("sensor", SENSORS[:2])
def test_hot_pixels_are_removed(make_recording, sensor):
    hand = make_hand_events(4000, sensor)
    [clean] = make_scenes(make_recording(hand, sensor))
    [hot] = make_scenes(make_recording(hand, sensor), "hot_pixels:3")
    assert hot.window.event_count > 5000
    assert np.abs(hot.denoise_frames() - clean.denoise_frames()).sum() < 0.15 * 4000


def test_coincident_on_and_off_events_cancel_only_with_polarity(make_recording):
    hand = make_hand_events(4000, (128, 128))
    flicker = sort_by_time(concatenate_events([hand, make_events(hand["t"], hand["x"], hand["y"], 1)]))
    sums = [
        Scene.of(
            next(
                windows(
                    make_recording(flicker, (128, 128), has_polarity=has_polarity),
                    Framing(500_000, 10, 24, True),
                    500_000,
                )
            )
        )
        .denoise_frames()
        .sum()
        for has_polarity in (True, False)
    ]
    assert sums == pytest.approx([0, 8000], abs=400)


@pytest.mark.parametrize("noise_severity, hot_pixel_severity", [(1, 3), (3, 2), (5, 2)])
def test_many_hot_pixels_in_noise_are_not_motion(make_recording, noise_severity, hot_pixel_severity):
    empty = make_recording(make_events([0, 9_999_999], 0, 0), (128, 128))
    assert not any(
        scene.is_moving
        for scene in make_scenes(empty, f"uniform_noise:{noise_severity}", f"hot_pixels:{hot_pixel_severity}")
    )

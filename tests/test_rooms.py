"""The bundled model with default settings, on real recordings."""

import sys
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from stream_space import Model, Pipeline, RunSettings, find_segments, run

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))
room, trials = import_module("room"), import_module("room_trials")


@pytest.fixture(scope="module")
def model():
    return Model.load()


def score_trials(model, selected, adapter="space"):
    totals = room.Totals()
    for trial in selected:
        for _, predictions in room.predict_trial(trial, model, [adapter]):
            totals += room.score_predictions(trial, predictions)
    assert totals.window_count
    return totals


def count_mistakes(totals):
    return totals.announcements.missed + totals.announcements.repeated + totals.announcements.false


def test_the_sample_recording_gives_its_three_gestures_and_nothing_in_its_rests(tmp_path):
    run(ROOT / "recordings/gestures.aedat4", tmp_path / "a.zarr")
    labels = (ROOT / "recordings/gestures_labels.csv").read_text().split()[1:]
    assert find_segments(tmp_path / "a.zarr").name.tolist() == [row.split(",")[0] for row in labels]


def test_the_demo_announces_every_gesture_once_and_nothing_else(model):
    totals = score_trials(model, trials.iter_demo(None))
    assert (totals.announcements.found, count_mistakes(totals)) == (11, 0)


@pytest.mark.parametrize("part", ["moved", "walkers"])
def test_real_people_are_recognised_away_from_the_middle(model, data_directory, part):
    totals = score_trials(model, islice(trials.PARTS[part](data_directory), 7))
    assert count_mistakes(totals) == 0 and totals.accuracy > 0.9


def test_waves_at_a_desk_are_announced_and_the_adapter_costs_none(model, data_directory):
    selected = [*trials.iter_desk(data_directory)][::3]
    adapted, unadapted = (
        score_trials(model, selected, adapter).announcements for adapter in ("space", "none")
    )
    assert adapted.found == len(selected) >= unadapted.found and adapted.false <= unadapted.false


def test_real_scenes_without_a_gesture_announce_none(model, data_directory):
    assert count_mistakes(score_trials(model, trials.iter_scenes(data_directory))) == 0


def test_a_wave_on_video_is_announced_and_its_mirror_image_is_the_other_hand(model, data_directory):
    waves = (trial for trial in trials.iter_videos(data_directory) if "wave" in trial.label)
    assert count_mistakes(score_trials(model, waves)) == 0


@pytest.mark.parametrize(
    ("path", "crop"),
    [
        ("gestures/right_arm_counter_clockwise/user02_fluorescent_led.csv", "64x128+0+0"),
        ("gestures/left_arm_clockwise/user02_fluorescent_led.csv", "32x32+60+50"),
        ("videos/right_hand_wave/wave_right_26.mp4", "320x100+0+0"),
    ],
)
def test_a_partly_visible_arm_is_never_idle(data_directory, path, crop):
    predictions = list(Pipeline(RunSettings(source=data_directory / path, crop=crop, adapter="none")))
    event_counts = np.array([prediction.window.event_count for prediction in predictions])
    is_idle = np.array([prediction.class_name is None for prediction in predictions])
    assert not is_idle[event_counts > 0.2 * event_counts.max()].any()

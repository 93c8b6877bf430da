import logging

import numpy as np
import pytest

from stream_space import Model, StreamSpaceError, inspect, open_source, record, run, teach, train
from stream_space.sources.datasets.dvs_gesture import GESTURES
from stream_space.training import example_recorder, rehearsal
from stream_space.training.example_recorder import ExampleRecorder
from stream_space.training.examples import collect_examples
from stream_space.training.initialization import copy_model
from stream_space.training.settings import TeachSettings, TrainSettings
from stream_space.training.summary import describe_training

CHOP = "simulate:?gestures=chop&seconds=1.5&rest=0.1"
SHORT_CLIPS = {"examples": 2, "seconds": 1, "pause": 0.1}


@pytest.fixture(scope="module")
def chops(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "chops"
    for seed in range(3):
        record(CHOP, directory / f"{seed}.aedat4", seed=seed)
    for path in directory.glob("*.csv"):
        path.unlink()
    return directory


def test_prompted_examples_teach_new_gestures(tmp_path, caplog):
    # A recording that matches the prompts: each clip is a pause of 0.5 s and an example of 1 s.
    clips = []
    for index, name in enumerate(["swipe", "chop"] * 3 + ["chop"]):
        events = next(iter(open_source(f"simulate:?gestures={name}&seconds=2&rest=0.1", seed=index))).read()
        events["t"] -= events["t"][0]
        clips.append(events[events["t"] < 1_500_000 + 500_000 * (index == 6)])
        clips[-1]["t"] += 1_500_000 * index
    np.save(tmp_path / "person.npy", np.concatenate(clips))

    with caplog.at_level("INFO"):
        options = {"gestures": "swipe, chop", "examples": 3, "seconds": 1, "pause": 0.5}
        model = teach(tmp_path / "person.npy", tmp_path / "mine.safetensors", **options)
    assert caplog.text.count("Recording chop") == 3 and "(6 of 6)" in caplog.text
    examples = inspect(tmp_path / "mine-examples")
    assert examples.labels == {"swipe": 3, "chop": 3} and examples.duration_s == pytest.approx(6, abs=0.05)
    assert model.settings.class_names == ("chop", "swipe", "no_gesture")
    assert model.settings.training["validation_spans"] == 6
    assert not [*(tmp_path / "mine-examples").glob(".*")]
    source = "simulate:?gestures=swipe,chop&people=3&seconds=1.5&rest=0.4"
    assert run(source, model=tmp_path / "mine.safetensors", seed=9, adapter="none").score.accuracy > 0.6


@pytest.mark.parametrize("gestures", ["no_gesture", "a,A", "a,../b"])
def test_invalid_gesture_names_are_rejected(tmp_path, gestures):
    with pytest.raises(StreamSpaceError, match="gestures"):
        teach("simulate:", tmp_path / "model", gestures=gestures)


def test_an_unknown_mirrored_name_is_rejected_before_any_recording(tmp_path):
    with pytest.raises(StreamSpaceError, match="--mirror names 'chp'"):
        teach(CHOP, tmp_path / "model", gestures="chop", mirror="chp", **SHORT_CLIPS)
    assert not [*tmp_path.rglob("*.aedat4")]


def test_a_taught_gesture_is_not_rehearsed_with_a_simulated_one_of_its_name(tmp_path):
    base = Model.load()
    taught = copy_model(base, ("arm_roll", "chop", "no_gesture"), base.settings.typical_events)
    settings = TrainSettings(source=CHOP, out=tmp_path / "model", start_from="bundled", keep=True)
    assert rehearsal.Rehearsal(taught, settings, print).class_names == ["arm_roll", "no_gesture"]


def collect_labels(directory, number, keep):
    [path] = record(CHOP, directory / "take.aedat4")
    (directory / "take_labels.csv").write_text(f"class,start_us,end_us\n{number},0,1500000\n")
    settings = TrainSettings(source=path, out=directory / "model", start_from="bundled", keep=keep)
    base = Model.load().settings
    return collect_examples(open_source(path), settings, lambda *_: None, base.framing, base).class_names


@pytest.mark.parametrize("keep, expected", [(True, "right_hand_wave"), (False, "2")])
def test_class_numbers_refer_to_the_kept_classes(tmp_path, keep, expected):
    assert collect_labels(tmp_path, 2, keep) == (expected,)


def test_class_numbers_from_zero_are_rejected_with_kept_classes(tmp_path):
    with pytest.raises(StreamSpaceError, match="numbered from 1"):
        collect_labels(tmp_path, 0, keep=True)


def test_a_source_that_ends_early_keeps_its_examples(tmp_path):
    with pytest.raises(StreamSpaceError, match="9 examples to go"):
        teach("simulate:", tmp_path / "model", gestures="a,b", duration=6)
    assert inspect(tmp_path / "model-examples").labels == {"a": 1}


@pytest.mark.parametrize("is_live", [True, False])
def test_interrupted_recording_resumes(tmp_path, monkeypatch, caplog, make_random_events, is_live):
    events, save_example = make_random_events(10_000, 10_000_000, start_us=0), example_recorder._save_example
    settings = TeachSettings(source=events, sensor="32x32", out="unused", gestures="a,b", **SHORT_CLIPS)

    def collect_examples():
        recorder = ExampleRecorder(settings, tmp_path)
        recorder._source.live = is_live
        caplog.clear()
        with caplog.at_level(logging.INFO):
            recorder.collect_examples()
        return recorder

    def interrupt_third_example(example, path):
        if path.name == "002.npy":
            raise KeyboardInterrupt
        save_example(example, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(example_recorder, "_save_example", interrupt_third_example)
        collect_examples()
    collect_examples()
    assert "(2 of 4)" not in caplog.text and "(3 of 4)" in caplog.text
    expected = {"a": 2, "b": 2} | ({"no_gesture": 4} if is_live else {})
    assert inspect(tmp_path).labels == expected
    assert (np.load(tmp_path / "a/002.npy")["t"][0] > 2_200_000) != is_live

    collect_examples().reset_progress()  # as after an interruption of the training
    assert inspect(tmp_path).labels == expected
    collect_examples()
    assert inspect(tmp_path).labels["a"] == 4


def test_a_directorys_files_teach_one_gesture_beside_the_kept_ones(chops, tmp_path, caplog):
    model = teach(chops, tmp_path / "model", gestures="chop", keep=True)
    assert model.settings.class_names == (*GESTURES, "chop", "no_gesture")
    assert model.settings.learning_rates == Model.load().settings.learning_rates
    rows = model.settings.training["kept_classes"]
    assert {row["name"] for row in rows} >= set(GESTURES[:3])
    assert np.mean([row["before"] - row["after"] for row in rows]) < 0.1
    assert "before  after" in describe_training(model.settings, "model")

    with caplog.at_level("INFO"):
        repeated = teach(chops, tmp_path / "model", gestures="chop", keep=True, overwrite=True)
    assert "Simulating" not in caplog.text and repeated.sha256 == model.sha256
    assert inspect(tmp_path / "model-examples").labels == {"chop": 3}


def test_a_directory_of_several_classes_names_train(chops, tmp_path):
    for directory, gestures in ((chops, "a,b"), (chops.parent, "a")):
        with pytest.raises(StreamSpaceError, match=r"stream-space train .* --from bundled --keep"):
            teach(directory, tmp_path / "model", gestures=gestures, keep=True)
    assert not [*tmp_path.iterdir()]


def test_one_no_gesture_clip_corrects_the_bundled_model(tmp_path):
    record(CHOP, path := tmp_path / "clips/no_gesture/clip.aedat4")
    next(path.parent.glob("*.csv")).unlink()
    model = train(tmp_path / "clips", tmp_path / "model", start_from="bundled", keep=True)
    assert model.settings.class_names == Model.load().settings.class_names
    assert run(tmp_path / "clips", model=model, adapter="none").score.accuracy > 0.8


def test_every_layer_trains_if_epochs_are_given(tmp_path):
    base = Model.load()
    names = ("left_hand_wave", "no_gesture")
    copy_model(base, names, base.settings.typical_events).save(tmp_path / "base")
    options = {"start_from": tmp_path / "base", "keep": True, "epochs": 1, "clean": True, "calibrate": False}
    model = train(CHOP, tmp_path / "model", **options)
    assert model.settings.class_names == ("left_hand_wave", "chop", "no_gesture")
    assert not model.network.cells[0].weight.equal(base.network.cells[0].weight)
    assert model.settings.training["kept_classes"][0]["name"] == "left_hand_wave"


def test_the_cache_is_never_stale_and_never_fatal(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("STREAM_SPACE_CACHE", str(tmp_path))
    monkeypatch.setattr(rehearsal, "_PACKAGE", tmp_path)
    monkeypatch.setattr(rehearsal, "MAX_CACHE_ENTRIES", 2)
    scenes, model = rehearsal.SceneSet("simulate:rooms?gesturing=0&scenes=1", 0), Model.load()

    def is_cached(**options):
        settings = TrainSettings(source="unused", out="unused", **{"clean": True} | options)
        caplog.clear()
        with caplog.at_level("INFO"):
            assert len(rehearsal.Rehearsal(model, settings, lambda *_: None).load_features(scenes).rates)
        return "Simulating" not in caplog.text

    assert not is_cached() and is_cached(seed=1)
    model.network.readout.bias.data += 1
    assert is_cached()
    [entry] = tmp_path.glob("rehearsal/*")
    entry.write_bytes(entry.read_bytes()[:500])
    assert not is_cached() and not is_cached(condition=False)
    model.network.cells[0].shift.data += 0.01
    assert not is_cached()
    (tmp_path / "seeding.py").write_text("# another version")
    assert not is_cached() and len([*tmp_path.glob("rehearsal/*")]) == 2
    monkeypatch.setenv("STREAM_SPACE_CACHE", str(tmp_path / "seeding.py"))
    assert not is_cached() and "Cannot write" in caplog.text

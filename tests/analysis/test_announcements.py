"""The announcement score, `tune` and `relabel_store`."""

import json
import shlex

import numpy as np
import pytest
import xarray

from stream_space import Model, Pipeline, RunSettings, StreamSpaceError, analysis, finish, record, run
from stream_space.analysis.announcements import Announcement, AnnouncementScorer, score_recording
from stream_space.analysis.formatting import format_announcements
from stream_space.cli.commands import app
from stream_space.core.events import Span

COUNTS = ["found", "missed", "repeated", "false", "false_per_hour"]


def score_seconds(spans, announcements, classes="AB", end_s=3600):
    """Times are in seconds. Each announcement comes 0.4 s after its segment's start."""
    return score_recording(
        [Span(name, round(start * 1e6), round(end * 1e6)) for name, start, end in spans],
        [Announcement(name, round((time - 0.4) * 1e6), round(time * 1e6)) for name, time in announcements],
        classes,
        (0, 500_000),
        round(end_s * 1e6),
    )


def test_each_announcement_is_found_repeated_or_false():
    spans = [("A", 10, 20), ("B", 30, 40), ("A", 50, 50.2), ("N", 60, 70), ("B", 80, 90)]
    announcements = [("A", 10.6), ("A", 15), ("A", 25), ("A", 35), ("A", 50.8), ("B", 65), ("B", 79.8)]
    score = score_seconds(spans, announcements)
    assert (
        format_announcements(score) == "3 of 4 found, 1 repeated, 3 false (3.0 an hour); median delay 600 ms"
    )
    assert score.delays_us == (600_000, 800_000, 0)
    assert (score + score).to_dict() == score.to_dict() | {"found": 6, "missed": 2, "repeated": 2, "false": 6}


def test_adjacent_spans_of_one_class_each_need_an_announcement():
    spans = [("A", 1, 3), ("A", 3, 5)]
    assert [score_seconds(spans, given).found for given in ([("A", 1.5)], [("A", 1.5), ("A", 3.5)])] == [1, 2]


def test_an_announcement_finds_the_span_that_it_overlaps_most():
    score = score_seconds([("A", 0, 0.8), ("A", 1, 4)], [("A", 1.5)])
    assert (score.delays_us, score.missed) == ((500_000,), 1)


def test_spans_that_could_not_be_announced_are_not_missed():
    assert score_seconds([("A", 1, 2), ("B", 3, 4), ("A", 9.9, 12), ("A", 20, 30)], [], "A", 10).missed == 1


def test_unlabelled_recording_is_not_scored(make_store):
    assert set(score_seconds([], [("A", 1)]).to_dict().values()) == {None}
    assert analysis.summarize(make_store("a.zarr", "0000"))[COUNTS].isna().all(axis=None)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A labelled clip, a clip in a directory that is not a class, and a recording with a label file."""
    directory = tmp_path_factory.mktemp("clips")
    for name in ("arm_roll/a", "unknown/b"):
        record("simulate:?gestures=arm_roll&seconds=1.5&rest=0.1", directory / f"{name}.npy")
        (directory / f"{name}_labels.csv").unlink()
    record("simulate:?gestures=right_hand_wave,air_drums&seconds=1.5&rest=0.6", directory / "takes/c.npy")
    return directory


@pytest.fixture(scope="module")
def scored_run(clips, tmp_path_factory):
    settings = RunSettings(source=clips, out=tmp_path_factory.mktemp("run") / "a.zarr", adapter="none")
    scorer = AnnouncementScorer(Model.load().settings, settings)
    finish(Pipeline(settings), scorer.add_prediction)
    return settings.out, scorer.compute_score()


def test_streaming_score_equals_the_store_score(scored_run):
    store, score = scored_run
    assert analysis.score_announcements(store) == score and score.found + score.missed == 3 and score.found
    assert analysis.summarize(store).iloc[0][[*score.to_dict()]].to_dict() == score.to_dict()


def test_tune_predicts_the_counts_of_a_new_run(scored_run, clips, tmp_path, capfd):
    app(["tune", scored_run[0], "--json", "--cooldown", "arm_roll=0.25"], standalone_mode=False)
    rows = json.loads(capfd.readouterr().out)
    [best] = [row for row in rows if row["best"]]
    assert rows[0]["median_delay_ms"] != best["median_delay_ms"]
    for row in (rows[0], best):
        command = ["run", str(clips), "--out", str(tmp_path / "a.zarr"), "--adapter", "none", "--overwrite"]
        app([*command, *shlex.split(row["options"])], standalone_mode=False)
        actual = analysis.score_announcements(tmp_path / "a.zarr").to_dict()
        assert actual == pytest.approx({name: row[name] for name in actual})


def test_tune_names_the_sensitivity_with_the_fewest_errors(make_store, capfd):
    """The gesture has 4 windows and the false one 2, so only 0.25 and 0.35 of the default separate them."""
    store = make_store("a.zarr", "0000" + "." * 20 + "11..", "0000" + "." * 24)
    table = analysis.tune(store).set_index("sensitivity")
    assert table.loc[[0.15, 0.35, 0.5], ["missed", "false"]].values.tolist() == [[1, 0], [0, 0], [0, 1]]
    assert table.index[table.best].tolist() == [0.35]
    app(["tune", str(store)], standalone_mode=False)
    assert "Fewest errors: --sensitivity 0.35" in capfd.readouterr().out
    with pytest.raises(StreamSpaceError, match="--labels"):
        analysis.tune(make_store("b.zarr", "0000"))


def test_relabelled_store_equals_a_run_with_the_corrected_labels(scored_run, clips, tmp_path):
    path = clips / "takes/c_labels.csv"
    original = path.read_text()
    path.write_text("class,start_s,end_s\nAir Drums,0.3,1.7\n1,1.9,2.1\nwalking,2.2,3\n2,3,4\n")
    try:
        actual = analysis.relabel_store(scored_run[0], clips)
        run(clips, tmp_path / "a.zarr", adapter="none")
    finally:
        path.write_text(original)
    expected, names = analysis.open_store(tmp_path / "a.zarr"), ["label", "span_start_us", "recording_spans"]
    xarray.testing.assert_equal(actual[names], expected[names])
    assert analysis.score_announcements(actual) == analysis.score_announcements(expected) != scored_run[1]
    assert not np.array_equal(actual.label, analysis.open_store(scored_run[0]).label)


def test_labels_option_rescores_each_command(make_store, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    make_store("a.zarr", "0000", start_us=0)
    (tmp_path / "labels.csv").write_text("class,start_s,end_s\n1,0,0.7\n")
    for command in ("tune --json", "export --windows a.csv", "report --out a.html"):
        app([*command.split(), "a.zarr", "--labels", "labels.csv"], standalone_mode=False)
    assert json.loads(capfd.readouterr().out.splitlines()[0])[-1]["found"] == 1
    assert (tmp_path / "a.csv").read_text().count('"frozen","right_arm_clockwise"') == 3
    assert "3 labelled windows" in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize(
    "name, recordings, cause",
    [
        ("missing.csv", 1, "does not exist"),
        ("late.csv", 1, "time unit"),
        ("late.csv", 2, "2 recordings"),
        ("", 1, "no label file"),
    ],
)
def test_labels_that_do_not_fit_the_store_are_refused(make_store, tmp_path, name, recordings, cause):
    store = make_store("a.zarr", "00", start_us=0, recording=[0, recordings - 1], recording_name=["a", "b"])
    (tmp_path / "late.csv").write_text("class,start_s,end_s\n1,100,200\n")
    with pytest.raises(StreamSpaceError, match=cause):
        analysis.relabel_store(store, tmp_path / name)

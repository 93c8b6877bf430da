"""Several sources in one process."""

import threading

import numpy as np
import pytest
import xarray

from stream_space import (
    IncompleteError,
    PipelineGroup,
    Sink,
    StreamSpaceError,
    finish,
    open_source,
    record,
    run,
    run_many,
)
from stream_space.adapters.averaging import RunningMean
from stream_space.pipeline.group_settings import resolve_source_settings
from stream_space.pipeline.settings import read_pipeline_file

TIMEOUT_S = 120


def load_results(store):
    return xarray.open_zarr(store).drop_vars(["wall_time", "compute_ms", "latency_ms"]).load()


def assert_equal_but_for_rounding(actual, expected):
    """Rounding can move a single spike, so the tolerance is far above float32's."""
    columns = ["t_start_us", "event_count", "adapted"]
    xarray.testing.assert_equal(actual[columns], expected[columns])
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=0.02)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    scenes = {"left_hand_wave": "128x128", "arm_roll": "96x64", "air_drums": "64x64"}
    return [
        record(
            f"simulate:?gestures={name}&seconds=1.2&rest=0.3", directory / f"{name}.aedat4", sensor=sensor
        )[0]
        for name, sensor in scenes.items()
    ]


@pytest.fixture(scope="module")
def expected(clips, tmp_path_factory):
    """Each clip's results when it runs alone."""
    directory = tmp_path_factory.mktemp("alone")
    return [load_results(run(clip, directory / clip.stem, device="cpu").settings.out) for clip in clips]


@pytest.mark.parametrize("core_count, preprocessor_count", [(2, 0), (16, 2)])
def test_each_source_gets_the_store_of_a_run_alone(
    clips, expected, tmp_path, monkeypatch, core_count, preprocessor_count
):
    monkeypatch.setattr("stream_space.pipeline.runtime.count_available_cores", lambda: core_count)
    group, counts = PipelineGroup(clips * 2, tmp_path, device="cpu"), set()
    finish(group, lambda _: counts.add(group._runtime.get_runtime().preprocessor_count))
    assert counts == {preprocessor_count}
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{index}.zarr" for index in range(6)]
    for index, alone in enumerate(expected * 2):
        actual = load_results(tmp_path / f"{index}.zarr")
        assert_equal_but_for_rounding(actual, alone)
        assert (actual.status, actual.events_read) == ("complete", alone.events_read)


def test_a_source_has_its_own_options_and_files(clips, tmp_path):
    sources = {"left": clips[0], "right": {"source": clips[1], "adapter": "none", "hop_ms": 500, "roll": 1}}
    group = run_many(sources, tmp_path / "out", hop_ms=300, keep_events=tmp_path / "take.npy")
    assert [(name, p.settings.adapter, p.settings.hop_ms) for name, p in group.items()] == [
        ("left", "space", 300), ("right", "none", 500)
    ]  # fmt: skip
    assert load_results(tmp_path / "out/left.zarr").adapted.any()
    rolled = [load_results(path) for path in tmp_path.glob("out/right/*.zarr")]
    assert len(rolled) > 1 and not any(store.adapted.any() for store in rolled)
    assert len(np.load(tmp_path / "take-left.npy")) == group["left"].source.tally.events_read


def test_failing_and_stalled_sources_do_not_affect_the_others(clips, expected, tmp_path, caplog):
    events, healthy_done = next(iter(open_source(clips[0]))).read(), threading.Event()

    def yield_then_fail():
        yield events
        raise OSError("the cable was pulled")

    def stall_then_yield():
        assert healthy_done.wait(TIMEOUT_S)
        yield events

    class BlockingSink(Sink):
        def add(self, prediction):
            assert healthy_done.wait(TIMEOUT_S)

    class NotifyingSink(Sink):
        def close(self, status, error):
            healthy_done.set()

    sources = {
        "missing": tmp_path / "missing.csv",
        "failing": yield_then_fail(),
        "stalled": stall_then_yield(),
    }
    group = PipelineGroup(
        sources | {"blocked": clips[0], "healthy": clips[0]}, tmp_path, sensor="128x128", device="cpu"
    )
    group["blocked"].sinks.append(BlockingSink())
    group["healthy"].sinks.append(NotifyingSink())
    with pytest.raises(IncompleteError, match="2 of 5 sources failed: missing, failing") as failure:
        finish(group)
    assert failure.value.result is group and "Source failing failed" in caplog.text
    assert "the cable was pulled" in str(group.errors["failing"])
    assert load_results(tmp_path / "failing.zarr").status == "failed"
    for name in ("stalled", "blocked", "healthy"):
        assert_equal_but_for_rounding(load_results(tmp_path / f"{name}.zarr"), expected[0])


def test_a_blocked_adapter_does_not_delay_a_source_with_another(clips):
    is_running, healthy_done = threading.Event(), threading.Event()

    class BlockingAdapter(RunningMean):
        def step_batch(self, batch):
            assert not is_running.is_set() or healthy_done.wait(TIMEOUT_S)
            return super().step_batch(batch)

    class NotifyingSink(Sink):
        def start(self, run):
            is_running.set()

        def close(self, status, error):
            healthy_done.set()

    group = PipelineGroup([clips[0], {"source": clips[0], "adapter": BlockingAdapter}], device="cpu")
    group["0"].sinks.append(NotifyingSink())
    finish(group)
    assert group["0"].windows == group["1"].windows > 0


def test_a_corruption_that_raises_fails_only_its_paced_source(clips):
    def raise_error(*_):
        raise ValueError("the corruption broke")

    with pytest.raises(IncompleteError, match="1 of 2 sources failed: 1") as failure:
        run_many([clips[0], {"source": clips[0], "corrupt": (raise_error, 1)}], speed=100, adapter="none")
    assert failure.value.result["0"].windows > 0


def test_a_warning_names_its_source(tmp_path, caplog):
    (path := tmp_path / "events.csv").write_text("t,x,y,p\n1,2,3,1\n900000,5,6,0\n")
    run_many([path, path], names="hall,door", adapter="none")
    assert {message.partition(":")[0] for message in caplog.messages} >= {"Source hall", "Source door"}


def test_an_endless_source_does_not_starve_another_and_stops_with_the_group(clips, tmp_path):
    group = PipelineGroup([{"source": "simulate:", "duration": 36_000}, clips[0]], tmp_path, adapter="none")

    class StoppingSink(Sink):
        def close(self, status, error):
            group["0"].stop()

    group["1"].sinks.append(StoppingSink())
    finish(group)
    assert [load_results(tmp_path / f"{name}.zarr").status for name in group] == ["interrupted", "complete"]


def test_a_missing_model_is_one_error_for_the_whole_run(clips, caplog):
    with pytest.raises(StreamSpaceError, match="no model file"):
        run_many(clips, model="missing")
    assert "failed" not in caplog.text


def test_an_existing_store_stops_the_run_before_any_source_starts(clips, tmp_path):
    run(clips[0], tmp_path / "1.zarr", duration=0.1, adapter="none")
    with pytest.raises(StreamSpaceError, match="--overwrite"):
        run_many(clips, tmp_path)
    with pytest.raises(StreamSpaceError, match="must be a directory"):
        run_many(clips, tmp_path / "1.zarr")
    assert [path.name for path in tmp_path.iterdir()] == ["1.zarr"]


@pytest.mark.parametrize(
    "sources, options, cause",
    [
        ("a.csv", {}, "must be a list"),
        (["a"] * 257, {}, "1 to 256"),
        (["a", "b"], {"names": "left"}, "1 names for 2 sources"),
        (["a", "b"], {"names": "left,Left"}, "Two sources are named"),
        (["a", "b"], {"names": "left,../right"}, "is invalid"),
        (["a", {"source": "b", "model": "m"}], {}, "Source 1: `model` can only be set for all"),
        (["a", {"source": "b", "name": "door", "hops": 1}], {}, "Source door: .*hops"),
    ],
)
def test_errors_name_their_cause(sources, options, cause):
    with pytest.raises(StreamSpaceError, match=cause):
        resolve_source_settings(sources, None, options)


def test_names_may_be_in_any_script_and_unicode_form():
    assert [*resolve_source_settings(["a", "b"], None, {"names": "ku\u0308che, दरवाजा"})] == [
        "küche",
        "दरवाजा",
    ]


def test_the_command_line_overrides_a_source_which_overrides_the_file(tmp_path):
    (path := tmp_path / "site.toml").write_text(
        'hop-ms = 50\nseed = 1\n[[sources]]\nsource = "a"\nName = "door"\nhop-ms = 200\nseed = 2\n'
        '[[sources]]\nsource = "b"\n'
    )
    options = read_pipeline_file(path, {"seed": 3})
    settings = resolve_source_settings(options.pop("sources"), None, options)
    assert [(name, s.source, s.hop_ms, s.seed) for name, s in settings.items()] == [
        ("door", "a", 200, 3),
        ("1", "b", 50, 3),
    ]
    assert read_pipeline_file(path, {"source": "c"}) == {"source": "c", "hop_ms": 50, "seed": 1}

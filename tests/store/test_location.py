from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import pytest
import xarray

from stream_space import StreamSpaceError, analysis, evaluate, report, run
from stream_space.store import location

WAVE = "simulate:?gestures=left_hand_wave&seconds=1&rest=0.2"


@pytest.fixture(params=["memory", "file"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path.as_posix()}"


def test_a_store_at_a_url_is_the_local_store(url, tmp_path):
    stores = f"{url}/remote.zarr", tmp_path / "local.zarr"
    for store in stores:
        run(WAVE, store)
    timings = ["wall_time", "compute_ms", "latency_ms"]
    xarray.testing.assert_equal(*(xarray.open_zarr(store).drop_vars(timings) for store in stores))

    with pytest.raises(StreamSpaceError, match="--overwrite"):
        run(WAVE, stores[0])
    run(WAVE, stores[0], duration=0.1, overwrite=True)
    assert analysis.open_store(stores[0]).sizes["window"] == 1


def test_other_data_at_a_url_is_never_replaced(url):
    with fsspec.open(f"{url}/photos/cat.png", "wb") as file:
        file.write(b"cat")
    with pytest.raises(StreamSpaceError, match="is not a store"):
        run(WAVE, f"{url}/photos", overwrite=True)


def test_access_to_a_synchronous_file_system_is_serialized():
    try_lock = partial(location._synchronous_lock.acquire, blocking=False)
    with (
        location.translate_remote_errors(location.resolve_location("memory://store")),
        ThreadPoolExecutor(1) as pool,
    ):
        assert not pool.submit(try_lock).result()


def test_a_sweep_at_a_url_resumes_and_is_reported(url, tmp_path):
    options = {"adapter": "frozen", "corrupt": "tilt:1", "out": f"{url}/sweep"}
    assert evaluate(WAVE, **options) == evaluate(WAVE, **options)  # the timings too, so nothing ran again
    assert "Accuracy against severity" in report(f"{url}/sweep", out=tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize("out, cause", [("nowhere://a.zarr", "nowhere"), ("memory://*.zarr", "must not")])
def test_a_url_that_cannot_be_used_is_named(out, cause):
    with pytest.raises(StreamSpaceError, match=cause):
        run(WAVE, out)

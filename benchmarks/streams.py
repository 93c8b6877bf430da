"""Several streams in one process, against one, on the CPU, in about three minutes. Run nothing beside it.

Every stream has the default settings and writes a store. RECORDINGS are reused in turn; by default they are
simulated people.
"""

import resource
import sys
import tempfile
from bisect import bisect_left
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np

from stream_space import Outcome, open_store, record, run, run_many

MAX_P99_LATENCY_MS = 100


def get_peak_memory_mb() -> float:
    """Of this process. With over five cores, several streams also have preprocessing processes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def load_columns(paths: list[Path], *names: str) -> list[np.ndarray]:
    stores = [open_store(path) for path in paths]
    return [np.concatenate([store[name].values for store in stores]) for name in names]


def compare_replays(sources: list[Path], directory: Path, seconds: float) -> dict[str, str]:
    """The peak memory only grows, so it is read after one stream's run, and again after the group's."""
    options, count = {"duration": seconds, "device": "cpu"}, len(sources)
    alone = [run(sources[0], directory / "0.zarr", **options)]
    alone_mb = get_peak_memory_mb()
    group = run_many(sources, directory / "group", **options).values()
    group_mb = get_peak_memory_mb()
    alone += [run(sources[index], directory / f"{index}.zarr", **options) for index in range(1, count)]

    window_count = sum(pipeline.windows for pipeline in group)
    alone_rate = window_count / sum(pipeline.elapsed_s for pipeline in alone)
    group_rate = window_count / max(pipeline.elapsed_s for pipeline in group)
    [expected], [actual] = (
        load_columns([parent / f"{index}.zarr" for index in range(count)], "prediction")
        for parent in (directory, directory / "group")
    )
    agreement = (actual == expected)[expected >= 0]
    return {
        f"Windows a second, {count} streams against one": (
            f"{group_rate / alone_rate:.2f}x ({group_rate:.0f} and {alone_rate:.0f})"
        ),
        "Peak memory": f"{group_mb / alone_mb:.2f}x ({group_mb:.0f} and {alone_mb:.0f} MB)",
        "Windows with motion whose class is the same as alone": f"{agreement.mean():.2%} of {agreement.size}",
    }


def find_paced_capacity(sources: list[Path], directory: Path, seconds: float, max_count: int) -> str:
    """Bisect for the largest number of real-time streams with every window adapted and a low latency."""
    p99_ms = {}

    def is_overloaded(count: int) -> bool:
        out, options = directory / f"paced-{count}", {"speed": 1, "overload": "skip", "duration": seconds}
        run_many([*islice(cycle(sources), count)], out, device="cpu", **options)
        outcome, latency_ms = load_columns([*out.glob("*.zarr")], "outcome", "latency_ms")
        skipped_count = np.isin(outcome, [Outcome.ADAPTATION_SKIPPED, Outcome.WINDOW_SKIPPED]).sum()
        p99_ms[count] = np.percentile(latency_ms, 99)
        idle = np.mean(outcome == Outcome.IDLE)
        print(
            f"{count} paced: p99 {p99_ms[count]:.0f} ms, {skipped_count} skipped, {idle:.0%} idle",
            file=sys.stderr,
        )
        return bool(skipped_count or p99_ms[count] >= MAX_P99_LATENCY_MS)

    count = bisect_left(range(1, max_count + 1), True, key=is_overloaded)
    return f"{count}{'+' * (count == max_count)} (p99 {p99_ms[count]:.0f} ms)" if count else "0"


@click.command(help=__doc__)
@click.argument("recordings", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--streams", default=8, help="The number of replayed streams.")
@click.option("--seconds", default=20.0, help="How much of each is replayed.")
@click.option("--max-paced", default=31, help="The largest number of paced streams to try.")
def main(recordings: tuple[Path, ...], streams: int, seconds: float, max_paced: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        sources = [*islice(cycle(recordings), streams)] or [
            record("simulate:", directory / f"{seed}.aedat4", seed=seed, duration=seconds)[0]
            for seed in range(streams)
        ]
        run(sources[0], duration=2, device="cpu")  # compiles the kernels
        rows = compare_replays(sources, directory, seconds)
        title = f"Paced streams with every window adapted, and p99 latency under {MAX_P99_LATENCY_MS} ms"
        rows[title] = find_paced_capacity(sources, directory, seconds, max_paced)
    print("| Measurement | Result |\n| --- | --- |")
    for title, result in rows.items():
        print(f"| {title} | {result} |")


if __name__ == "__main__":
    main()

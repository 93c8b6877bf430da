import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_space.core.events import make_events
from stream_space.core.sorting import sort_by_time


@given(st.lists(st.integers(-30, 30), max_size=80), st.sampled_from([1, 10**15]))
def test_dense_and_sparse_events_are_sorted_as_numpy_does_stably(times, spacing):
    events = make_events(np.array(times, np.int64) * spacing, np.arange(len(times)), 0)
    assert sort_by_time(events).tolist() == events[np.argsort(events["t"], kind="stable")].tolist()

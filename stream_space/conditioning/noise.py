"""Distinguish motion from sensor noise."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stream_space.conditioning.filters import NEIGHBOURHOOD, convolve_images, find_order_statistic, sum_pool
from stream_space.windows.frames import Frames

MIN_ACTIVE_CELLS = 5
"""The number of neighbouring cells above the noise floor that counts as motion."""
DISPERSION_PATCH_SIZE, MAX_NOISE_DISPERSION = 4, 3.0
"""A patch's side in blocks, and the variance-to-mean ratio of its counts above which they are not noise."""


def remove_hot_pixels(counts: Frames) -> Frames:
    """Return `counts`, [bin, polarity, row, column], with each hot block replaced by its neighbours' mean.

    A hot block fires in nearly every bin while its neighbours do not.
    """
    baseline = np.sort(counts.sum(axis=1), axis=0)[len(counts) // 4]
    if baseline.max() < 2:
        return counts
    median = np.median(baseline)
    baseline = (baseline - median - np.sqrt(median)).clip(0)
    # A morphological opening with a 2x2 square, which preserves a moving limb and removes hot pixels.
    eroded = sliding_window_view(np.pad(baseline, 1), (2, 2)).min(axis=(2, 3))
    is_hot = baseline >= 4 * sliding_window_view(eroded, (2, 2)).max(axis=(2, 3)) + 2 + np.sqrt(median)
    neighbour_count = np.maximum(convolve_images(~is_hot, NEIGHBOURHOOD), 1)
    return np.where(is_hot, convolve_images(counts * ~is_hot, NEIGHBOURHOOD) / neighbour_count, counts)


def estimate_noise_floor(totals: Frames) -> float:
    """Return the mean Poisson noise count per cell of `totals`, [row, column].

    It is derived from the lower quartile of the 3x3 sums, which motion rarely affects.
    """
    patches = convolve_images(totals, NEIGHBOURHOOD)[1:-1, 1:-1].ravel()
    quartile = find_order_statistic(patches, len(patches) // 4) if len(patches) else 0
    return (0.337 + math.sqrt(0.337**2 + quartile)) ** 2 / 9 if quartile > 0 else 0.0


def find_active_cells(totals: Frames, noise_floor: float) -> NDArray[np.bool_]:
    """Return a mask of the cells of `totals` that significantly exceed `noise_floor`.

    Single cells and pairs are excluded, since they are residues of hot pixels.
    """
    is_above_noise = totals > noise_floor + 3.5 * math.sqrt(noise_floor) + 1.5
    return is_above_noise & (convolve_images(is_above_noise, NEIGHBOURHOOD) >= 3)


def is_overdispersed(counts: Frames) -> bool:
    """Return whether `counts`, [bin, polarity, row, column], vary more than Poisson noise can.

    Motion that covers the whole image raises `estimate_noise_floor`, and is found only this way. The expected
    counts allow each patch its own rate, as for hot pixels, and each bin its own, as for flicker.
    """
    actual = np.stack([sum_pool(image, DISPERSION_PATCH_SIZE).ravel() for image in counts.sum(axis=1)])
    expected = np.outer(actual.sum(axis=1), actual.sum(axis=0)) / max(actual.sum(), 1)
    return bool(np.mean((actual - expected) ** 2 / (expected + 1)) > MAX_NOISE_DISPERSION)

"""Segment a window into motion regions, with a background model and a decaying event history."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_space.conditioning import filters, flicker, noise
from stream_space.conditioning.background import update_background
from stream_space.conditioning.filters import NEIGHBOURHOOD, convolve_images, find_order_statistic
from stream_space.core import simd
from stream_space.core.events import Box
from stream_space.core.simd import WIDTH, compile_cached, load, store
from stream_space.windows import Window
from stream_space.windows.frames import Frames
from stream_space.windows.grid import Grid

HISTORY_TIME_CONSTANT_S = 3.0
"""Counts only time with motion, since a person cannot leave without moving."""
MAX_REGIONS = 4
SEARCH_BOX_SCALE = 12
"""The search box's side over the region's radius, large enough to include the body of a waving hand."""
IMAGE_SIZE = 48
"""The side of `MotionRegion.image`, a multiple of WIDTH."""


class MotionRegion(NamedTuple):
    search_box: Box
    image: Frames
    """[channel, row, column], the person detector's input.

    The channels are the log counts of the history, the window, its first third, its last third and each half
    of its context, if it has any; and then a mask of the sensor area.
    """


class Segmentation(NamedTuple):
    counts: Frames
    """The window's counts without flicker and background."""
    noise_floor: float
    """The expected number of noise events per block."""
    regions: list[MotionRegion]
    elapsed_s: float
    """The time since the previous window's end, at most one window."""


class MotionSegmenter:
    """Segments one recording's windows in order. For speed, it pools blocks into cells of `cell_size`."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.cell_size = grid, max(1, round(min(grid.shape) / 64))
        self.history, self.history_weight = np.zeros(grid.shape, np.float32), 0.0
        cell_shape = filters.sum_pool(self.history, self.cell_size).shape
        self.background = np.zeros((2, *cell_shape), np.float32)
        self.end_us: int | None = None

    def segment_window(self, window: Window, person_boxes: list[Box]) -> Segmentation:
        """Return the segmentation of `window`, and update the history and the background model.

        Activity within `person_boxes` (in pixels) never becomes background, so a gesture can be sustained.
        """
        assert window.phasors is not None
        start_us = max(window.start_us, window.start_us if self.end_us is None else self.end_us)
        elapsed_s, self.end_us = (window.end_us - start_us) / 1e6, window.end_us
        context_bins, window_bins = window.framing.context_bins, window.framing.window_bins
        totals, cells, noise_floor = self._compute_totals(window.counts[context_bins:])
        counts = flicker.suppress_steady_blocks(window.counts, noise_floor / self.cell_size**2, window_bins)
        counts = flicker.suppress_mains_flicker(counts, window.phasors)
        if counts is not window.counts:
            totals, cells, noise_floor = self._compute_totals(counts[context_bins:])
        is_person = self._mask_boxes(person_boxes, cells.shape)
        foreground = update_background(self.background, cells, noise_floor, is_person, elapsed_s)
        if foreground is not None:
            cells = cells * foreground
            foreground = filters.upsample_nearest(foreground, self.cell_size, counts.shape)
            counts, totals = counts * foreground, totals * foreground

        regions, clusters = [], self._find_clusters(cells, noise_floor)
        if not clusters and noise_floor and noise.is_overdispersed(counts[context_bins:]):
            noise_floor, clusters = 0.0, self._find_clusters(cells, 0.0)
        if clusters:
            decay = math.exp(-elapsed_s / HISTORY_TIME_CONSTANT_S)
            window_weight = 1e6 * elapsed_s / window.framing.window_us
            self.history *= decay
            self.history += window_weight * totals
            self.history_weight = decay * self.history_weight + window_weight
            third, half = max(1, window_bins // 3), (context_bins + 1) // 2
            parts = [counts[context_bins:][:third], counts[-third:]]
            parts += [counts[:half], counts[half:context_bins]] if context_bins else []
            channels = np.empty((2 + len(parts), *totals.shape), np.float32)
            channels[0], channels[1] = self.history / self.history_weight, totals
            for index, part in enumerate(parts, 2):
                part.sum(axis=(0, 1), out=channels[index])
            regions = [MotionRegion(box, self._render_region(channels, box, size)) for box, size in clusters]
        return Segmentation(counts, noise_floor / self.cell_size**2, regions, elapsed_s)

    def _compute_totals(self, counts: Frames) -> tuple[Frames, Frames, float]:
        """Return the totals per block, the totals per cell, and the noise floor per cell."""
        totals = counts.sum(axis=(0, 1))
        cells = filters.sum_pool(totals, self.cell_size)
        return totals, cells, noise.estimate_noise_floor(cells)

    def _mask_boxes(self, boxes: list[Box], shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return a mask of the cells within `boxes`, which are in pixels."""
        mask = np.zeros(shape, np.bool_)
        for box in boxes:
            edges = box.left, box.top, box.left + box.width, box.top + box.height
            left, top, right, bottom = (
                max(0, int(edge / self.cell_size / self.grid.block_size)) for edge in edges
            )
            mask[top:bottom, left:right] = True
        return mask

    def _find_clusters(self, cells: Frames, noise_floor: float) -> list[tuple[Box, float]]:
        """Return the search box and event count of the largest connected components of active cells."""
        is_active = noise.find_active_cells(cells, noise_floor)
        components = _measure_components(
            cells, noise_floor, is_active, convolve_images(is_active, NEIGHBOURHOOD)
        )
        largest = sorted(components.tolist(), key=lambda moments: -moments[0])[:MAX_REGIONS]
        cell_pixels, shorter_side = self.cell_size * self.grid.block_size, min(self.grid.sensor.size)
        clusters = []
        for event_count, *moments in largest:
            if event_count > 0.02 * largest[0][0]:
                column, row, mean_square = (moment / event_count for moment in moments)
                radius = cell_pixels * max(mean_square - column**2 - row**2, 0) ** 0.5
                side = min(max(SEARCH_BOX_SCALE * radius, 0.3 * shorter_side), 2 * shorter_side)
                left, top = ((centre + 0.5) * cell_pixels - side / 2 for centre in (column, row))
                clusters.append((Box(left, top, side, side), event_count))
        return clusters

    def _render_region(self, channels: Frames, search_box: Box, event_count: float) -> Frames:
        """Return `MotionRegion.image`. It is logarithmic, since a torso emits 1% of a hand's events."""
        log_scales = np.full(len(channels), 1e-4 * event_count + 0.2, np.float32)
        log_scales[0] = 2e-5 * event_count + 0.2 / max(self.history_weight, 1)
        counts, area = self.grid.crop(channels, search_box, IMAGE_SIZE)
        image = np.empty((len(channels) + 1, *area.shape), np.float32)
        _compress_counts(counts, area, area.max(), log_scales, image)
        return image


@compile_cached(noise)
def _measure_components(
    cells: Frames, noise_floor: float, is_active: NDArray[np.bool_], unvisited: Frames
) -> NDArray[np.float64]:
    """Return a row for each component of the non-zero `unvisited` with enough active cells, and clear that.

    A row holds the sums of 1, x, y and x^2 + y^2 over the active cells, weighted by their excess over noise.
    """
    (rows, columns), component_count = cells.shape, 0
    components, stack = np.empty((cells.size, 4)), np.empty(cells.size, np.int64)
    for seed in range(cells.size):
        total = x_sum = y_sum = square_sum = 0.0
        stack[0], stack_size, active_count = seed, int(unvisited.flat[seed] > 0), 0
        while stack_size:
            stack_size -= 1
            y, x = divmod(stack[stack_size], columns)
            unvisited[y, x] = 0
            if is_active[y, x]:
                weight = cells[y, x] - noise_floor
                total, x_sum, y_sum = total + weight, x_sum + weight * x, y_sum + weight * y
                square_sum, active_count = square_sum + weight * (x * x + y * y), active_count + 1
            for row, column in (y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1):
                if 0 <= row < rows and 0 <= column < columns and unvisited[row, column]:
                    stack[stack_size], unvisited[row, column] = row * columns + column, 0
                    stack_size += 1
        if active_count >= noise.MIN_ACTIVE_CELLS:
            for index, moment in enumerate((total, x_sum, y_sum, square_sum)):
                components[component_count, index] = moment
            component_count += 1
    return components[:component_count]


@compile_cached(filters, simd)
def _compress_counts(
    counts: Frames, area: Frames, max_area: float, log_scales: Frames, image: Frames
) -> None:
    """Fill `image` with the log of each channel's excess over its lower-tercile density, and then `area`."""
    densities = np.empty(area.size, np.float32)
    for channel in range(len(counts)):
        inside_count = 0
        for y in range(IMAGE_SIZE):
            for x in range(IMAGE_SIZE):
                if area[y, x] > 0.5 * max_area:
                    densities[inside_count] = counts[channel, y, x] / area[y, x]
                    inside_count += 1
        density = find_order_statistic(densities[:inside_count], inside_count // 3)
        for start in range(0, area.size, WIDTH):
            excess = load(counts, (channel, 0, start)) - density * load(area, (0, start))
            store(
                image, (channel, 0, start), (1.0 + excess * (excess > 0.0) / log_scales[channel]).log() / 3.0
            )
    for start in range(0, area.size, WIDTH):
        store(image, (len(counts), 0, start), load(area, (0, start)) / max_area)

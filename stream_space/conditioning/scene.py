"""Detect motion in a window, and normalize its noise and event rate across cameras."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stream_space.conditioning import noise
from stream_space.conditioning.filters import NEIGHBOURHOOD, convolve_images
from stream_space.windows import Window
from stream_space.windows.frames import Frames

MOTION_PATCH_SIZE = 7
"""The side, in cells, of the square that must contain `MIN_ACTIVE_CELLS` active cells."""
BLUR_SIGMA = 2 / 3
"""In cells. The blur fills in dead pixels and reduces sensitivity to spatial jitter."""
# The blur is truncated below three sigmas, so that frames stay sparse.
_BLUR_WEIGHTS = np.exp(-((np.arange(-1, 2) / BLUR_SIGMA) ** 2) / 2)
_BLUR_TAPS = tuple((_BLUR_WEIGHTS / _BLUR_WEIGHTS.sum()).tolist())


@dataclass(frozen=True)
class Scene:
    """A window with hot pixels removed and its noise floor estimated, at the resolution of its counts."""

    window: Window
    counts: Frames
    noise_floor: Frames | float
    """The expected number of noise events per cell."""
    is_moving: bool
    """Based on spatial structure, since noise alone can produce more events than a gesture."""

    @classmethod
    def of(cls, window: Window) -> Self:
        """Return the scene of the full sensor area, from `window` alone. `iter_scenes` tracks a person."""
        counts = noise.remove_hot_pixels(window.counts)
        recent = counts[window.framing.context_bins :]
        totals = recent.sum(axis=(0, 1))
        noise_floor = noise.estimate_noise_floor(totals)
        is_active = noise.find_active_cells(totals, noise_floor)
        if convolve_images(is_active, (1.0,) * MOTION_PATCH_SIZE).max() >= noise.MIN_ACTIVE_CELLS:
            return cls(window, counts, noise_floor, is_moving=True)
        if noise_floor and noise.is_overdispersed(recent):
            return cls(window, counts, 0.0, is_moving=True)
        return cls(window, counts, noise_floor, is_moving=False)

    def denoise_frames(self) -> Frames:
        """Return blurred frames of `framing.shape`, without noise or coincident ON and OFF events."""
        counts = self.counts
        if np.any(self.noise_floor):
            expected = convolve_images(np.full(counts.shape[2:], self.noise_floor, np.float32), NEIGHBOURHOOD)
            context_bins = self.window.framing.context_bins
            parts = counts[:context_bins], counts[context_bins:]  # the context may be empty
            counts = np.concatenate([_attenuate_noise(part, expected) for part in parts])
        frames = convolve_images(self.window.to_frames(counts), _BLUR_TAPS)
        # An edge produces one polarity at a time, and noise produces both.
        return (frames - frames[:, ::-1]).clip(0) if counts.shape[1] == 2 else frames

    def conditioned(self, typical_events: float) -> Frames:
        """Return denoised frames, [bin, polarity, row, column], scaled to sum to `typical_events`."""
        frames = self.denoise_frames()
        return frames * np.float32(typical_events / np.maximum(frames.sum(), 1e-6))


def _attenuate_noise(counts: Frames, expected: Frames) -> Frames:
    """Attenuate each cell by the fraction of its neighbourhood's events that `expected` noise explains."""
    actual = np.maximum(convolve_images(counts.sum(axis=(0, 1)), NEIGHBOURHOOD), 1e-6)
    attenuated: Frames = counts * np.maximum(1 - (expected + np.sqrt(expected)) / actual, 0)
    return attenuated

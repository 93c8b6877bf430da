"""A learned correction of the network's input, with few and bounded parameters. All zeros is the identity."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from stream_space.adapters.cpu_contrast import EPSILON, CpuContrast
from stream_space.adapters.cpu_filter import BLUR_RADIUS, CpuFilter
from stream_space.core.simd import WIDTH
from stream_space.windows.frames import Framing

PARAMETERS = {
    "rotation": (-0.65, 0.65, 1.0),  # radians
    "zoom": (-0.35, 0.35, 0.5),  # logarithm of the factor
    "shift_x": (-0.2, 0.2, 0.5),  # half image widths
    "shift_y": (-0.2, 0.2, 0.5),
    "sharpen_fine": (-0.5, 2.5, 4.0),  # multiples of the detail that each of BLUR_SIGMAS removes
    "sharpen_coarse": (-0.4, 2.5, 4.0),
    "contrast": (-0.75, 0.75, 1.5),  # added to the exponent of the counts
    "gain": (-0.7, 0.7, 1.5),  # logarithm of the factor
}
"""Each parameter's lower bound, upper bound and relative step size."""
BIN_GAIN = (-1.5, 1.5, 1.0)
"""The same for the logarithm of each bin's gain."""
BLUR_SIGMAS = (0.8, 1.6)
"""In cells. Each blur is cut off at three sigmas."""
MAX_MIXING_NORM = 0.95
"""For the matrix that adds bins to each other. Below 1, it cannot reverse time."""
MIXING_STEP_SIZE = 5.0
"""Divided by the number of bins."""
CONTRAST_OFFSET = 0.1
"""Added to the counts, on the network's scale, so that the contrast's gradient stays finite."""


class InputTransform:
    """Rotates, zooms, shifts and sharpens a window, mixes its bins, and sets its contrast and gain.

    x' = gain * (x1 + CONTRAST_OFFSET)^contrast * x1,  x1 = relu(bin_gains (I + mixing) sharpen(warp(x)))

    Before the gain, the event count is restored. The warp is a similarity, so it cannot mirror.
    """

    def __init__(self, framing: Framing, input_gain: float, device: torch.device) -> None:
        self.bins, self.input_gain = framing.bins, input_gain
        self._lower_bounds, self._upper_bounds, steps = torch.tensor(
            [*PARAMETERS.values(), *[BIN_GAIN] * self.bins], device=device
        ).T
        self.step_sizes = torch.cat([steps, steps.new_full((self.bins**2,), MIXING_STEP_SIZE / self.bins)])
        cells = torch.arange(framing.size, device=device, dtype=torch.float32)
        centres = (2 * cells + 1) / framing.size - 1
        self._grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=-1)[None]
        self._rotated_grid = torch.stack([-self._grid[..., 1], self._grid[..., 0]], dim=-1)
        sigmas = cells.new_tensor(BLUR_SIGMAS)[:, None]
        offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=device)
        taps = (-(offsets / sigmas).square() / 2).exp() * (offsets.abs() < 3 * sigmas)
        self._taps = taps / taps.sum(dim=1, keepdim=True)
        self._blur_matrices = (
            self._taps[:, None, None] * ((cells - cells[:, None])[..., None] == offsets)
        ).sum(3)
        self._identity = torch.eye(self.bins, device=device)

    def __call__(self, frames: Tensor, parameters: Tensor) -> Tensor:
        """Return `frames` [batch, bin, polarity, row, column], each window transformed by its `parameters`.

        Those are [batch, parameter]: PARAMETERS, the bins' gains and the mixing matrix. `frames` may hold
        only a window's last bins.
        """
        rotation, zoom, shift_and_sharpen, contrast_and_gain, bin_gains, mixing = parameters.split(
            [1, 1, 4, 2, self.bins, self.bins**2], dim=1
        )
        images, bins = frames, frames.shape[1]
        if has_polarity := frames.shape[2] == 2:  # filtered with its sign, so that ON and OFF can cancel
            off, on = frames.unbind(2)
            images = torch.stack([on - off, torch.minimum(on, off)], dim=2)
        similarity = zoom.exp() * torch.cat([rotation.cos(), rotation.sin()], dim=1)
        arguments = images.flatten(1, 2), torch.cat([similarity, shift_and_sharpen], dim=1)
        images = CpuFilter.apply(*arguments, self._taps) if frames.is_cpu else self.filter_images(*arguments)
        matrices = bin_gains.exp()[..., None] * (self._identity + mixing.view(-1, self.bins, self.bins))
        images = matrices[:, -bins:, -bins:] @ images.view(len(frames), bins, -1)
        if has_polarity:
            signed, common = images.view(frames.shape).unbind(2)
            images = (torch.stack([-signed, signed], dim=2).relu() + common[:, :, None].relu()).flatten(2)
        is_vectorized = frames.is_cpu and frames[0].numel() % WIDTH == 0
        adjust = CpuContrast.apply if is_vectorized else adjust_contrast
        offset_scale = CONTRAST_OFFSET / self.input_gain
        return adjust(images, frames.flatten(2), contrast_and_gain, offset_scale).view(frames.shape)

    def filter_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Return `images` [batch, channel, row, column], warped and sharpened. A CPU uses `CpuFilter`.

        `parameters` is [batch, 6]: the zoom times the rotation's cosine and sine, the shifts, and the
        amounts of sharpening. Only the grid takes a gradient, which CUDA computes deterministically.
        """
        cos, sin, shift, sharpen = parameters[:, None, None].split([1, 1, 2, 2], dim=3)
        warped = grid_sample(images, cos * self._grid + sin * self._rotated_grid + shift, align_corners=False)
        blurs = self._blur_matrices[:, None]
        details = warped[:, None] - blurs @ warped[:, None] @ blurs
        return warped + (sharpen[:, 0] @ details.flatten(2)).view_as(warped)

    def clamp_parameters(self, parameters: Tensor) -> Tensor:
        """Return `parameters` [batch, parameter], projected into their bounds."""
        named, mixing = parameters.split([len(self._upper_bounds), self.bins**2], dim=1)
        mixing = mixing * (MAX_MIXING_NORM / mixing.norm(dim=1, keepdim=True)).clamp(max=1)
        return torch.cat([named.clamp(self._lower_bounds, self._upper_bounds), mixing], dim=1)


def adjust_contrast(images: Tensor, frames: Tensor, parameters: Tensor, offset_scale: float) -> Tensor:
    """Return relu(`images`) with its contrast set, and the event count of `frames` times the gain.

    Both are [batch, bin, cell], and `parameters` is [batch, 2]: the contrast and the gain's logarithm.
    """
    contrast, gain = parameters[..., None].split(1, dim=1)
    counts, event_count = images.relu(), count_events(frames)
    # Scaling the offset in place of the counts changes only a factor, which the last line removes.
    offset = count_events(counts) / event_count * offset_scale
    counts = counts * (contrast * (counts + offset).log()).exp()
    return counts * (event_count * gain.exp() / count_events(counts))


def count_events(counts: Tensor) -> Tensor:
    """Return [batch, 1, 1] for [batch, bin, cell]. Two sums round the same on any thread count."""
    return counts.sum(dim=2, keepdim=True).sum(dim=1, keepdim=True) + EPSILON

"""Spiking ConvLSTM layers, each with 2x2 max pooling, and a linear classifier on the last one's rates."""

import copy
import math
from functools import cache, partial

import torch
from torch import Tensor, nn

from stream_space.core.prediction import Layer
from stream_space.models.convlstm import Kernel, select_kernel
from stream_space.models.convlstm.layer_output import Carry, LayerOutput
from stream_space.models.mirror import run_with_mirror_image
from stream_space.models.network import Activity, Network, NetworkOutput, compute_firing_rates, multiply_rows
from stream_space.models.settings import ModelSettings

INITIAL_SHIFTS = (1.0, 0.0, 0.0, 1.0)
"""The input and output gates start open. Otherwise the last layer starts silent, and nothing learns."""


class ConvLSTMLayer(nn.Module):
    truncated = False
    """Whether gradients leave out the path through the layer's own earlier spikes."""

    def __init__(self, inputs: int, channels: int, scaled: bool) -> None:
        super().__init__()
        # Spikes are rare, so their weights start larger than a dense network's would.
        from_input = torch.randn(4 * channels, inputs, 3, 3) * 0.5 / inputs**0.5
        from_self = torch.randn(4 * channels, channels, 3, 3) * 0.2 / channels**0.5
        self.weight = nn.Parameter(torch.cat([from_input, from_self], dim=1))
        self.scale = nn.Parameter(torch.ones(4 * channels)) if scaled else None
        self.shift = nn.Parameter(torch.tensor(INITIAL_SHIFTS).repeat_interleave(channels))

    def compute_scaled_weight(self) -> Tensor:
        """Return the weight times `scale`, which equals scaling the gates and is far less work."""
        return self.weight if self.scale is None else self.weight * self.scale.view(-1, 1, 1, 1)

    def forward(
        self, inputs: LayerOutput, kernel: Kernel, carry: Carry, surrogate_width: float
    ) -> LayerOutput:
        return kernel(
            inputs, self.compute_scaled_weight(), self.shift, self.truncated, carry, surrogate_width
        )


class ConvLSTM(Network):
    kernel: Kernel | None = None
    """Overrides `select_kernel`."""
    surrogate_width = 1.0
    """The half-width of the surrogate gradient. It changes no spike, and a wider one is slower."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        _, polarities, size, _ = settings.framing.shape
        self.input_gain, channels = settings.input_gain, settings.channels
        self.patch_shape, self.readout_steps = settings.patch_shape, settings.readout_steps
        self.carries_state, self._continued_bins = settings.carries_state, settings.continued_bins
        self._mirrored_indices = settings.mirrored_indices
        input_channels, size = polarities * math.prod(self.patch_shape), size // self.patch_shape[-1]
        self.cells = nn.ModuleList(
            ConvLSTMLayer(inputs, outputs, settings.scaled)
            for inputs, outputs in zip([input_channels, *channels], channels, strict=False)
        )
        self.layers = [
            Layer(f"lstm{depth + 1}", width, width * (size >> depth) ** 2)
            for depth, width in enumerate(channels)
        ]
        self._state_shapes = [
            (2, size >> depth, size >> depth, width) for depth, width in enumerate(channels)
        ]
        self.dropout = nn.Dropout(0.2)
        self.readout: nn.Linear = nn.Linear(self.layers[-1].neurons // 4, len(settings.class_names))

    def make_copy(self) -> ConvLSTM:
        """Return a copy whose weights have the CPU kernels' memory layout, so no call transposes them."""
        network = copy.deepcopy(self)
        for cell in network.cells:
            assert isinstance(cell, ConvLSTMLayer)
            cell.weight.data = cell.weight.data.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
        return network

    def optimize_for_inference(self) -> Network:
        """Return a copy with each scale folded into its weight.

        Its input gradient is truncated, which halves its cost and guides the input transform equally well.
        """
        network = self.make_copy().requires_grad_(False)
        for cell in network.cells:
            assert isinstance(cell, ConvLSTMLayer)
            cell.weight.data, cell.scale, cell.truncated = cell.compute_scaled_weight(), None, True
        return network

    def forward(
        self, frames: Tensor, measure: bool = False, potential: bool = False, state: Tensor | None = None
    ) -> NetworkOutput:
        if state is not None:
            frames = frames[:, -self._continued_bins :]
        run_layers = partial(self._run_layers, measure, potential)
        if measure and self._mirrored_indices:
            return run_with_mirror_image(run_layers, frames, state, self._mirrored_indices)
        return run_layers(frames, state)

    def _run_layers(
        self, measure: bool, potential: bool, frames: Tensor, state: Tensor | None
    ) -> NetworkOutput:
        kernel = self.kernel or select_kernel(frames.device)
        if potential:  # the fast kernels pass gradients through spikes alone
            from stream_space.models.convlstm import reference

            kernel = reference.run
        signal = LayerOutput(self._prepare_input(frames, is_reference=potential or bool(self.kernel)))
        # The next window's readout starts one step later than this one's.
        first_step = signal.values.shape[1] - self.readout_steps if self.carries_state else None
        spikes, activity, new_states = [], [], []
        for cell, layer_state in zip(self.cells, self._split_state(state, len(frames)), strict=True):
            inputs = signal
            signal = cell(inputs, kernel, Carry(layer_state, first_step), self.surrogate_width)
            spikes.append(signal.values.movedim(-1, 2))
            if self.carries_state and signal.state is not None:
                new_states.append(signal.state.flatten(1))
            if measure:
                class_count = self.readout.out_features if cell is self.cells[-1] else 0
                activity.append(_measure_activity(inputs, signal, class_count, slice(first_step, None)))
        rates = compute_firing_rates(spikes[-1], self.readout_steps)
        voltage = signal.voltage.movedim(-1, 2) if potential and signal.voltage is not None else None
        logits = multiply_rows(self.dropout(rates), self.readout.weight) + self.readout.bias
        state = torch.cat(new_states, dim=1) if new_states else None
        return NetworkOutput(logits, spikes, activity, voltage, self.readout_steps, state)

    def _split_state(self, state: Tensor | None, batch_size: int) -> list[Tensor | None]:
        """Return each layer's part of `state`, repeated for all the views of each window."""
        if state is None:
            return [None] * len(self.cells)
        sizes = [math.prod(shape) for shape in self._state_shapes]
        rows = state.view(-1, 1, state.shape[-1])[..., : sum(sizes)]  # any more is the mirror image's
        rows = rows.expand(-1, batch_size // len(rows), -1).flatten(0, 1)
        parts = rows.split(sizes, dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._state_shapes, strict=True)]

    def _prepare_input(self, frames: Tensor, is_reference: bool) -> Tensor:
        """Return compressed counts [batch, step, row, column, channel], with each patch as channels."""
        indices = _index_patches(frames.shape[1:], self.patch_shape, frames.device)
        if frames.is_cpu and frames.dtype == torch.float32 and not is_reference:
            from stream_space.models.convlstm.cpu_input import CpuInput

            patches = CpuInput.apply(frames.flatten(1), indices.view(-1), self.input_gain)
        else:
            counts = self.compress_counts(frames).flatten(1)
            patches = counts.gather(1, indices.view(1, -1).expand(len(frames), -1))
        return patches.view(-1, *indices.shape)


@cache
@torch.inference_mode(False)
def _index_patches(shape: torch.Size, patch_shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Return the input's flat indices in folded order. A gather is much faster than the permutation."""
    (bins, rows, columns), cells = patch_shape, torch.arange(shape.numel(), device=device).view(shape)
    patches = cells.unflatten(3, (-1, columns)).unflatten(2, (-1, rows)).unflatten(0, (-1, bins))
    return patches.permute(0, 3, 5, 2, 1, 4, 6).flatten(3).contiguous()


def _measure_activity(inputs: LayerOutput, outputs: LayerOutput, class_count: int, steps: slice) -> Activity:
    """An operation is one non-zero input times one weight. The last layer includes the classifier's."""
    assert outputs.fired is not None
    fired, sources = outputs.fired[:, steps], inputs.values.detach()[:, steps]
    *_, rows, columns, channels = fired.shape
    # Any type of spikes counts exactly to 255, and a sum in their own type needs no converted copy.
    by_neuron = fired.sum(dim=1, dtype=fired.dtype if fired.shape[1] < 256 else torch.float32).float()
    recurrent_counts = (by_neuron - fired[:, -1]).sum(dim=3)
    active_counts = sources.sign().sum(dim=1, dtype=torch.float32).sum(dim=3) + recurrent_counts
    operations = (active_counts.long() * _count_fan_out(rows, columns, channels, fired.device)).sum(
        dim=(1, 2)
    )
    if class_count:
        operations += class_count * outputs.values[:, steps].count_nonzero(dim=(1, 2, 3, 4))
    return Activity(by_neuron.sum(dim=(1, 2)), operations)


@cache
def _count_fan_out(rows: int, columns: int, channels: int, device: torch.device) -> Tensor:
    """Return [row, column]: the number of gates that a source reaches, which is lower on the border."""
    neighbours = nn.functional.pad(torch.ones(rows, columns, dtype=torch.int64), (1, 1, 1, 1))
    return (4 * channels * neighbours.unfold(0, 3, 1).unfold(1, 3, 1).sum(dim=(2, 3))).to(device)

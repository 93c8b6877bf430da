"""The settings that a model file stores beside its weights. Nothing here needs torch."""

import operator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from stream_space.core.events import Sensor
from stream_space.core.segment_rule import SegmentRule
from stream_space.core.settings import MAX_WINDOW_MS, make_choice_validator
from stream_space.windows.frames import Framing

TYPICAL_INPUT = 0.25
CUSTOM_MODULE = "own-module"
"""The `arch` of a user's module, which no file can rebuild."""
MAX_WIDTH = 8
_CONVLSTM = "convlstm.network:ConvLSTM"


class Architecture(NamedTuple):
    builder: str
    """The import path of what builds the network. It is imported late, since Norse is slow to load."""
    channels: tuple[int, ...]
    bins: int
    size: int = 32
    scaled: bool = True
    small_sensor: Architecture | None = None
    """Used where a cell would be under two pixels wide, so that single pixels would dominate it."""

    def select_for_sensor(self, sensor: Sensor) -> Architecture:
        return self.small_sensor if self.small_sensor and max(sensor.size) < 2 * self.size else self

    def scale_channels(self, width: float) -> tuple[int, ...]:
        """Return the channel counts times `width`, each rounded to a size that the network can run."""
        unit = 16 if self.builder == _CONVLSTM else 4
        return tuple(unit * max(1, round(channels * width / unit)) for channels in self.channels)


ARCHITECTURES = {
    "convlstm": Architecture(
        _CONVLSTM, (16, 32, 64), bins=10, small_sensor=Architecture(_CONVLSTM, (32, 64), bins=10, size=16)
    ),
    "convlstm-paper": Architecture(_CONVLSTM, (32, 64), bins=32, scaled=False),
    "vgg9": Architecture("backbones.vgg9:build", (8, 8, 16, 16, 32, 32, 32, 128), bins=8),
    "resnet11": Architecture("backbones.resnet11:build", (8, 16, 32, 64, 64, 128), bins=8),
    "transformer": Architecture("backbones.transformer:build", (16, 32, 64, 128, 128), bins=8),
}


class ModelSettings(BaseModel):
    """Sizes are spelled out, not looked up by name, so a file still opens when a default changes."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: Literal[1, 2, 3] = 3
    """Each version adds fields that an earlier reader must not ignore. Their defaults suit older files."""
    arch: Annotated[str, make_choice_validator([*ARCHITECTURES, CUSTOM_MODULE])]
    channels: tuple[Annotated[int, Field(gt=0, le=1024)], ...] = ()
    scaled: bool = False
    """Whether each gate of a ConvLSTM has a learned scale beside its shift."""
    patch_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 1, 1)
    """The bins, rows and columns of input cells that a ConvLSTM takes as the channels of one position."""
    readout_steps: NonNegativeInt = 0
    """The number of final steps whose spikes a ConvLSTM's classifier reads; 0 means all."""
    carries_state: bool = False
    """Whether a ConvLSTM continues from the previous window's neuron state, when the hop is one step."""
    class_names: Annotated[tuple[str, ...], Field(min_length=2)]
    mirrored_classes: tuple[str, ...] = ()
    """What each class becomes in a mirror. If given, a ConvLSTM's answer includes the mirror image's."""
    segment_rule: SegmentRule = Field(
        default_factory=lambda fields: SegmentRule.from_class_names(fields["class_names"])
    )
    framing: Framing
    typical_events: Annotated[float, Field(gt=0)]
    """The median number of events in a training window."""
    learning_rates: dict[str, float] = {}
    """The step size that validation chose for each adapter."""
    adapter_options: dict[str, dict[str, float]] = {}
    """The other values that it chose for each adapter."""
    calibrated_for: Annotated[dict[str, dict[str, str]], Field(exclude_if=operator.not_)] = {}
    """For each adapter, the options of `evaluate` that its values were chosen for."""
    training: dict[str, Any] = {}
    """How the model was made."""

    @property
    def step_count(self) -> int:
        """The number of time steps for which the network runs on one window."""
        return self.framing.bins // self.patch_shape[0]

    @property
    def step_us(self) -> float:
        return self.framing.window_us / self.framing.window_bins * self.patch_shape[0]

    @property
    def continued_bins(self) -> int:
        """The number of final bins that the network reads when it continues from the previous window."""
        return self.readout_steps * self.patch_shape[0]

    @property
    def counted_steps(self) -> int:
        """The number of steps that a window's spike and operation counts cover, with its mirror image."""
        return (self.readout_steps if self.carries_state else self.step_count) * (
            1 + bool(self.mirrored_classes)
        )

    @property
    def mirrored_indices(self) -> tuple[int, ...]:
        """The index in `class_names` of each of `mirrored_classes`."""
        return tuple(map(self.class_names.index, self.mirrored_classes))

    @property
    def accepts_unfiltered_frames(self) -> bool:
        """False if conditioning also selects the person, or affects the background class or carried state."""
        return not (self.framing.follow or self.segment_rule.background_class or self.carries_state)

    @property
    def input_gain(self) -> float:
        """The factor that brings a typical window's counts to a mean of TYPICAL_INPUT over bins and cells."""
        return TYPICAL_INPUT * self.framing.bins * self.framing.size**2 / self.typical_events

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        framing, pool_count = self.framing, 0 if self.arch == CUSTOM_MODULE else 3
        if pool_count and ARCHITECTURES[self.arch].builder == _CONVLSTM:
            pool_count = len(self.channels)
            if not self.channels or any(channels % 16 or channels > 512 for channels in self.channels):
                raise ValueError("a ConvLSTM's channels must be multiples of 16, up to 512")
        bins, rows, columns = self.patch_shape
        if framing.bins % bins or rows != columns:
            raise ValueError(f"patch_shape={self.patch_shape} must be square and divide {framing.bins} bins")
        if self.carries_state and not 0 < self.readout_steps <= self.step_count:
            raise ValueError(f"carries_state needs readout_steps from 1 to {self.step_count}")
        if self.mirrored_classes and sorted(self.mirrored_classes) != sorted(self.class_names):
            raise ValueError("mirrored_classes must be a permutation of class_names")
        if not (0 < framing.size <= 256 and framing.size % (rows * 2**pool_count) == 0):
            raise ValueError(f"size={framing.size} must be 1 to 256 and halve evenly wherever it is pooled")
        if not (
            0 <= framing.context_bins < framing.bins <= 256
            and framing.bins <= framing.window_us <= MAX_WINDOW_MS * 1000
        ):
            raise ValueError(f"a window must have 1 to 256 bins and last at most {MAX_WINDOW_MS} ms")
        return self

"""The event-driven CPU kernels as a differentiable PyTorch function, with one window to a thread."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stream_space.core.simd import WIDTH, Array, allocate_zeros
from stream_space.models.convlstm import cpu_kernels, cpu_tape, cpu_winograd
from stream_space.models.convlstm.cpu_tape import Tape
from stream_space.models.convlstm.cpu_threads import map_on_threads
from stream_space.models.convlstm.cpu_weights import KernelWeights, untransform_gradient
from stream_space.models.convlstm.cpu_winograd import is_adjoint_faster
from stream_space.models.convlstm.layer_output import NO_CARRY, Carry, LayerOutput, needs_gradient

MAX_PARTITIONS, WINDOWS_PER_PARTITION = 8, 4
"""The weight's gradient is summed in parts that do not depend on the thread count, so it rounds the same."""
MAX_TAPE_BYTES = 1 << 30
"""For one layer and batch. The windows beyond it run forward again in the backward pass."""
_EMPTY = np.empty(0, np.float32)


def _to_array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=True))


class _Pass:
    """One layer's forward pass over a batch, and what its backward pass needs."""

    def __init__(
        self,
        inputs: LayerOutput,
        weights: KernelWeights,
        bias: Tensor,
        truncated: bool,
        carry: Carry,
        surrogate_width: float,
    ) -> None:
        self.frames, self.mask, self.bias = _to_array(inputs.values), inputs.sensitive, _to_array(bias)
        self.weights, self.truncated, self.carried_step = weights, truncated, carry.step
        self.surrogate_width = float(surrogate_width)
        batch_size, steps, rows, columns, _ = self.frames.shape
        channels = len(self.bias) // 4
        self.is_dense = np.zeros(batch_size, bool)
        cpu_winograd.find_dense_windows(self.frames, self.is_dense)
        self.fired = np.empty((batch_size, steps + 1, rows, columns, channels), np.uint8)
        if carry.state is None:
            self.initial = [np.zeros((2, rows, columns, channels), np.float32)] * batch_size
            self.fired[:, 0] = 0
        else:
            self.initial = [*carry.state.numpy()]
            self.fired[:, 0] = carry.state.numpy()[:, cpu_kernels.VOLTAGE] > cpu_kernels.THRESHOLD
        self.pooled_shape = batch_size, steps, rows // 2, columns // 2, channels
        self.sensitive, self.argmax = np.empty((2, *self.pooled_shape), np.uint8)
        self.tapes: dict[int, Tape] = {}

    def run_forward(self, needs_tape: bool) -> tuple[Tensor, ...]:
        """Return the pooled spikes, `fired`, `sensitive` and the carried state."""
        (batch_size, steps, *_), state_shape = self.pooled_shape, self.initial[0].shape
        pooled = np.empty(self.pooled_shape, np.float32)
        carried = np.empty((batch_size, math.prod(state_shape) * (self.carried_step is not None)), np.float32)
        tape_count = needs_tape * MAX_TAPE_BYTES // (self.fired[0].size * cpu_tape.BYTES_PER_NEURON)

        def run_window(index: int) -> None:
            tape = self._run_window(index, steps * (index < tape_count), pooled[index], carried[index])
            if index < tape_count:
                self.tapes[index] = tape

        map_on_threads(run_window, batch_size)
        arrays = pooled, self.fired[:, 1:], self.sensitive, carried.reshape(-1, *state_shape)
        return tuple(map(torch.from_numpy, arrays))

    def _run_window(self, index: int, tape_steps: int, pooled: Array, carried: Array) -> Tape:
        tape = Tape(tape_steps, self.initial[index])
        dense_weight = self.weights.dense if self.is_dense[index] else _EMPTY
        cpu_kernels.forward(
            self.frames[index], self.weights.by_source, self.bias, dense_weight, tape.states, tape.gates,
            self.fired[index], pooled, self.sensitive[index], self.argmax[index], carried,
            self.carried_step or 0, self.surrogate_width,
        )  # fmt: skip
        return tape

    def run_backward(self, d_pooled: Array, for_inputs: bool, for_weight: bool) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, the weight and the bias."""
        batch_size, steps, rows, columns, input_channels = shape = self.frames.shape
        weights, depth = self.weights, len(self.bias)
        shape = shape if for_inputs else (batch_size, 0, 0, 0, input_channels)
        masks = np.ones(shape, np.uint8) if self.mask is None or not for_inputs else _to_array(self.mask)
        d_inputs = np.empty((*shape[:-1], input_channels + -input_channels % WIDTH), np.float32)
        adjoints = (
            weights.input_adjoint if for_inputs and is_adjoint_faster(masks, rows, columns) else _EMPTY,
            weights.recurrent_adjoint
            if not self.truncated and is_adjoint_faster(self.sensitive, rows, columns)
            else _EMPTY,
        )
        sizes = depth, for_weight * weights.by_source.size
        dense_size = len(weights.dense) if for_weight and self.is_dense.any() else 0
        partition_count = min(
            math.ceil(batch_size / (WINDOWS_PER_PARTITION if for_weight else 1)), MAX_PARTITIONS
        )

        def split_gradient(gradient: Array) -> tuple[Array, Array, Array]:
            """Return the parts for the bias, `weights.by_source` and `weights.dense`."""
            return gradient[:depth], gradient[depth : sum(sizes)], gradient[sum(sizes) :]

        def run_partition(first: int) -> Array:
            gradient = allocate_zeros(sum(sizes) + dense_size)
            d_bias, d_weight, d_dense = split_gradient(gradient)
            for index in range(first, batch_size, partition_count):
                tape = self.tapes.pop(index, None) or self._run_window(
                    index, steps, np.empty_like(d_pooled[index]), _EMPTY
                )
                cpu_kernels.backward(
                    self.frames[index], weights.by_source, *adjoints, tape.states, tape.gates,
                    self.fired[index], self.argmax[index], d_pooled[index], masks[index], d_inputs[index],
                    d_weight, d_dense if self.is_dense[index] else _EMPTY, d_bias, self.truncated,
                    self.surrogate_width,
                )  # fmt: skip
            return gradient

        d_bias, d_sparse, d_dense = split_gradient(
            reduce(np.ndarray.__iadd__, map_on_threads(run_partition, partition_count))
        )
        d_weight = torch.from_numpy(d_sparse.reshape(-1, 9, depth))
        if dense_size:
            d_weight[:input_channels] += untransform_gradient(d_dense, depth)
        return (
            torch.from_numpy(d_inputs[..., :input_channels]) if for_inputs else None,
            d_weight.permute(2, 0, 1).unflatten(2, (3, 3)) if for_weight else None,
            torch.from_numpy(d_bias),
        )


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer_pass: _Pass, *_: Tensor) -> Any:
        """The tensors are the pass's input, weight and bias, which autograd needs for its graph."""
        ctx.layer_pass, outputs = layer_pass, layer_pass.run_forward(needs_tape=True)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_pooled: Tensor, *_: None) -> Any:
        return None, *ctx.layer_pass.run_backward(_to_array(d_pooled), *ctx.needs_input_grad[1:3])


def run(
    inputs: LayerOutput,
    weight: Tensor,
    bias: Tensor,
    truncated: bool = False,
    carry: Carry = NO_CARRY,
    surrogate_width: float = 1.0,
) -> LayerOutput:
    layer_pass = _Pass(inputs, KernelWeights(weight), bias, truncated, carry, surrogate_width)
    tensors = inputs.values, weight, bias
    pooled, fired, sensitive, state = (
        _Layer.apply(layer_pass, *tensors) if needs_gradient(*tensors) else layer_pass.run_forward(False)
    )
    return LayerOutput(pooled, fired, sensitive, state=state)

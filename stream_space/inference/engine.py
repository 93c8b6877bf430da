"""Adapt to and classify the windows of many streams in batches, with one copy of the weights."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_space.adapters.base import NEURON_STATE, Adapter, Tensors, WindowBatch
from stream_space.core.prediction import NO_PREDICTION, Outcome, Result
from stream_space.inference.requests import InferenceRequest, InferenceResponse, StreamState
from stream_space.inference.runners import Arrays, Row, Runner, build_runner
from stream_space.models.model import Model
from stream_space.models.network import NetworkOutput
from stream_space.models.settings import CUSTOM_MODULE
from stream_space.seeding import generator

MAX_CPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE = 16, 64
MAX_MEAN_VIEWS = 8
"""With more views than this, the batch size shrinks in proportion, which bounds memory."""
STATE_PREFIX = "state/"


class _Job(NamedTuple):
    position: int
    request: InferenceRequest
    state: StreamState


class _Mode(NamedTuple):
    """What the windows of one batch have in common."""

    is_adapted: bool
    is_overlapping: bool = False
    is_continued: bool = False
    """Whether they start from the previous window's neuron state."""


class InferenceEngine:
    """Holds a network and an adapter, but no stream's state. Any thread may call it; calls take turns.

    The constructor pays every one-off cost: it compiles the kernels, and captures the CUDA graphs.
    """

    def __init__(
        self, model: Model, adapter: Adapter | None, device: torch.device, max_batch_size: int = 1
    ) -> None:
        self.settings, self.device = model.settings, device
        # Adapters substitute weights and register hooks, so an engine runs its own copy of the network.
        # A user's module may not survive a copy, so its engines share it, and take turns on its lock.
        is_user_module = model.settings.arch == CUSTOM_MODULE
        with model.network.lock:
            network = model.network if is_user_module else model.network.make_copy()
            self._network = network.to(device).eval()
            self.adapter = adapter = adapter and replace(adapter, network=network)
            self._frozen_network = adapter.frozen_network if adapter else network.optimize_for_inference()
            initial_state = adapter.initial_state() if adapter else {}
            self._initial_arrays = {name: value.numpy(force=True) for name, value in initial_state.items()}

            limit = MAX_CPU_BATCH_SIZE if device.type == "cpu" else MAX_GPU_BATCH_SIZE
            if is_user_module or (adapter and not adapter.has_batched_step):
                limit = 1
            elif adapter:
                limit = min(limit, limit * MAX_MEAN_VIEWS // adapter.views)
            self.max_batch_size = max(1, min(max_batch_size, limit))
            self._build_runners()

    def make_initial_state(self) -> StreamState:
        return StreamState({name: array.copy() for name, array in self._initial_arrays.items()})

    def predict_batch(
        self, requests: Sequence[InferenceRequest], states: Sequence[StreamState]
    ) -> list[InferenceResponse]:
        """Return a response for each of `requests`, and update the corresponding one of `states`.

        A state may occur several times. Its requests then take effect in order.
        """
        # Round n holds the windows that depend on n earlier ones, so each round can run as a batch.
        rounds: defaultdict[int, list[_Job]] = defaultdict(list)
        progress: dict[StreamState, tuple[StreamState, int]] = {}
        for position, (request, state) in enumerate(zip(requests, states, strict=True)):
            working_state, depth = progress.get(state) or (StreamState(state.arrays), 0)
            has_state = working_state.arrays or (depth and self.settings.carries_state)
            if request.reset_state or not has_state:
                working_state, depth = self.make_initial_state(), 0
            rounds[depth].append(_Job(position, request, working_state))
            progress[state] = working_state, depth + 1

        responses: dict[int, InferenceResponse] = {}
        with self._network.lock:
            for jobs in rounds.values():
                responses |= self._run_round(jobs)
        for state, (working_state, _) in progress.items():
            state.arrays = working_state.arrays
        return [responses[position] for position in range(len(requests))]

    def _run_round(self, jobs: list[_Job]) -> dict[int, InferenceResponse]:
        """Return the responses by position, for `jobs` that all have different states."""
        responses = {}
        groups: defaultdict[_Mode, list[_Job]] = defaultdict(list)
        for job in jobs:
            position, request, state = job
            is_predicted = request.frames is not None and not request.skip_window
            self._advance_state(state, request.overlap * is_predicted)
            if is_predicted:
                is_adapted = bool(self.adapter) and not request.skip_adaptation
                mode = _Mode(is_adapted, is_adapted and request.overlap > 0, NEURON_STATE in state.arrays)
                groups[mode].append(job)
            else:
                outcome = Outcome.IDLE if request.frames is None else Outcome.WINDOW_SKIPPED
                responses[position] = InferenceResponse(self._make_empty_result(outcome), 0.0)

        frozen_outcome = Outcome.ADAPTATION_SKIPPED if self.adapter else Outcome.FROZEN
        for mode, group in groups.items():
            for start in range(0, len(group), self.max_batch_size):
                batch, start_time = group[start : start + self.max_batch_size], time.monotonic()
                if mode.is_adapted:
                    results = self._predict_adapted(batch, mode)
                else:
                    results = self._predict_frozen(batch, mode, frozen_outcome)
                compute_ms = 1e3 * (time.monotonic() - start_time) / len(batch)
                for job, result in zip(batch, results, strict=True):
                    responses[job.position] = InferenceResponse(result, compute_ms)
        return responses

    def _advance_state(self, state: StreamState, overlap: float) -> None:
        """Prepare `state` for a window. Its neuron state is kept only for a hop of exactly one step."""
        arrays = dict(state.arrays)
        neuron_state = arrays.pop(NEURON_STATE, None)
        state.arrays = self.adapter.advance_state(arrays, overlap) if self.adapter else arrays
        hop_us = (1 - overlap) * self.settings.framing.window_us
        if neuron_state is not None and overlap and math.isclose(hop_us, self.settings.step_us):
            state.arrays = state.arrays | {NEURON_STATE: neuron_state}

    def _predict_frozen(self, jobs: Sequence[_Job], mode: _Mode, outcome: Outcome) -> list[Result]:
        outputs = self._runners[mode]([self._make_row(mode, *job[1:]) for job in jobs])
        updates = _extract_updates(outputs)
        for row, job in enumerate(jobs):
            _apply_updates(job.state, updates, row)
        return make_results([outcome] * len(jobs), outputs)

    def _predict_adapted(self, jobs: Sequence[_Job], mode: _Mode) -> list[Result]:
        """A window whose step is not finite keeps its old state, and gets the frozen network's result."""
        outputs = self._runners[mode]([self._make_row(mode, *job[1:]) for job in jobs])
        updates = _extract_updates(outputs)
        is_finite = _are_rows_finite([outputs["loss"], outputs["class_scores"], *updates.values()])
        rejected = outputs.get("rejected", [False] * len(jobs))
        results = make_results(
            [Outcome.STEP_REJECTED if flag else Outcome.ADAPTED for flag in rejected], outputs
        )
        for row, job in enumerate(jobs):
            if is_finite[row]:
                _apply_updates(job.state, updates, row)
            else:
                frozen_mode = _Mode(False, is_continued=mode.is_continued)
                (result,) = self._predict_frozen([job], frozen_mode, Outcome.STEP_NOT_FINITE)
                results[row] = replace(result, loss=results[row].loss)
        return results

    def _list_state_names(self, mode: _Mode) -> list[str]:
        return [*self._initial_arrays] * mode.is_adapted + [NEURON_STATE] * mode.is_continued

    def _make_row(self, mode: _Mode, request: InferenceRequest, state: StreamState) -> Row:
        """Return one window's arguments for `_compute_outputs`: frames, state and random numbers."""
        assert request.frames is not None
        row = [request.frames, *(state.arrays[name] for name in self._list_state_names(mode))]
        if self.adapter and mode.is_adapted and self.adapter.uses_unfiltered_frames:
            row.append(request.frames if request.unfiltered_frames is None else request.unfiltered_frames)
        # Seeding a generator takes longer than a window's part of a large GPU batch.
        if self.adapter and mode.is_adapted and self._is_random:
            if not isinstance(seed := request.seed, np.random.Generator):
                seed = generator(seed, "views", *request.window_key)
            row += self.adapter.draw(seed)
        return row

    def _compute_outputs(self, mode: _Mode, frames: Tensor, *tensors: Tensor) -> Tensors:
        state = dict(zip(self._list_state_names(mode), tensors, strict=False))
        if not (self.adapter and mode.is_adapted):
            with torch.no_grad():
                output = self._frozen_network(frames, measure=True, state=state.get(NEURON_STATE))
                return collect_outputs(output.logits.softmax(dim=1), output, output.logits)
        with torch.enable_grad():
            drawn = [*tensors[len(state) :]]
            unfiltered_frames = drawn.pop(0) if self.adapter.uses_unfiltered_frames else None
            batch = WindowBatch(frames, state, drawn, mode.is_overlapping, unfiltered_frames)
            step = self.adapter.step_batch(batch)
        assert step.prediction
        class_scores, output, unadapted_logits = step.prediction
        outputs = collect_outputs(
            class_scores, output, output.logits if unadapted_logits is None else unadapted_logits
        )
        updates = {name: value for name, value in (step.state or {}).items() if name in self._initial_arrays}
        outputs |= {"loss": step.loss} | {STATE_PREFIX + name: value for name, value in updates.items()}
        return outputs if step.rejected is None else outputs | {"rejected": step.rejected}

    def _build_runners(self) -> None:
        rng, sample_state = np.random.default_rng(0), self.make_initial_state()
        self._is_random = bool(self.adapter and self.adapter.draw(rng))

        def sample_row(mode: _Mode) -> Row:
            frames = (rng.random(self.settings.framing.shape, np.float32) < 0.05).astype(np.float32)
            frames *= self.settings.typical_events / max(float(frames.sum()), 1)
            return self._make_row(mode, InferenceRequest(frames, rng, (0, 0), True), sample_state)

        def build_mode_runner(mode: _Mode) -> Runner:
            function = partial(self._compute_outputs, mode)
            return build_runner(function, partial(sample_row, mode), self.device, self.max_batch_size)

        frozen, adapted, overlapping = _Mode(False), _Mode(True), _Mode(True, is_overlapping=True)
        self._runners = {frozen: build_mode_runner(frozen)}
        if self.adapter:
            self._runners[adapted] = self._runners[overlapping] = build_mode_runner(adapted)
            if self.adapter.has_batched_step:  # `step` is not told `is_overlapping`
                self._runners[overlapping] = build_mode_runner(overlapping)
        if self.settings.carries_state:
            _apply_updates(sample_state, _extract_updates(self._runners[frozen]([sample_row(frozen)])), 0)
            for mode in (frozen, overlapping) if self.adapter else (frozen,):
                continued = mode._replace(is_continued=True)
                self._runners[continued] = build_mode_runner(continued)

    def _make_empty_result(self, outcome: Outcome) -> Result:
        layers = self._network.layers
        probabilities = np.full(len(self.settings.class_names), np.nan, np.float32)
        spikes = np.zeros(sum(layer.channels for layer in layers), np.int64)
        operations = np.zeros(len(layers), np.int64)
        return Result(
            outcome, probabilities, NO_PREDICTION, NO_PREDICTION, np.nan, np.nan, spikes, operations
        )


def collect_outputs(class_scores: Tensor, output: NetworkOutput, unadapted_logits: Tensor) -> Tensors:
    spikes, operations = zip(*output.activity, strict=True)
    outputs = {
        "class_scores": class_scores,
        "logits": output.logits,
        "unadapted_logits": unadapted_logits,
        "spikes": torch.cat(spikes, dim=1),
        "operations": torch.stack(operations, dim=1),
    }
    return outputs if output.state is None else outputs | {STATE_PREFIX + NEURON_STATE: output.state}


def _extract_updates(outputs: Arrays) -> Arrays:
    return {
        key.removeprefix(STATE_PREFIX): array
        for key, array in outputs.items()
        if key.startswith(STATE_PREFIX)
    }


def _apply_updates(state: StreamState, updates: Arrays, row: int) -> None:
    state.arrays = state.arrays | {name: array[row, ...] for name, array in updates.items()}


def _are_rows_finite(arrays: list[NDArray[Any]]) -> NDArray[np.bool]:
    return np.all([np.isfinite(array).reshape(len(array), -1).all(axis=1) for array in arrays], axis=0)


@np.errstate(invalid="ignore")
def make_results(outcomes: list[Outcome], outputs: Arrays) -> list[Result]:
    probabilities = outputs["class_scores"] / outputs["class_scores"].sum(axis=1, keepdims=True)
    columns = (
        probabilities,
        probabilities.argmax(axis=1).tolist(),
        outputs["unadapted_logits"].argmax(axis=1).tolist(),
        outputs["loss"].tolist() if "loss" in outputs else [np.nan] * len(outcomes),
        (-np.logaddexp.reduce(outputs["logits"], axis=1)).tolist(),
        outputs["spikes"].astype(np.int64),
        outputs["operations"].astype(np.int64),
    )
    return [Result(*fields) for fields in zip(outcomes, *columns, strict=True)]

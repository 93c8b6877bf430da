"""Streaming SPACE: one gradient step for each window, towards spikes that are consistent along the stream.

The paper asks only that a window's views agree, which they can do on a wrong class, and discards each step.
Here the views must agree on the prototype of their likely class, and the steps accumulate in an input
transform, which learns to undo persistent shifts: a rotated camera, a blur, a smear in time.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from stream_space.adapters.averaging import Fraction
from stream_space.adapters.base import (
    NEURON_STATE,
    AdapterPrediction,
    Step,
    Tensors,
    WindowBatch,
    compute_gradients,
)
from stream_space.adapters.input_transform import InputTransform
from stream_space.adapters.prototypes import Prototypes, PrototypeUpdate, compute_diversity
from stream_space.adapters.space.correction import UNFILTERED_PREFIX, CorrectedBatch, StatisticsCorrection
from stream_space.adapters.views import make_views, sample_view_parameters
from stream_space.models.network import NetworkOutput
from stream_space.seeding import generator

BASE_STEP_SIZE = 0.005
"""The length of Adam's first steps at a learning rate of 1."""
DECAY_STEPS, MAX_DECAY_STEPS = 100, 1000
"""Step n is 1 / sqrt(1 + n / DECAY_STEPS) as long as the first, until n is MAX_DECAY_STEPS."""
ADVANTAGE_WINDOWS = 20
"""The transform's advantage is its mean gain in prototype similarity over about this many windows."""
UNFILTERED_ADVANTAGE = UNFILTERED_PREFIX + "advantage"
"""The state's key for the advantage over the unfiltered window. The other is over the conditioned one."""
FULL_ADVANTAGE = 0.05
"""At this advantage the transformed views would have all the weight. At 0 they have half."""
MAX_TRANSFORM_WEIGHT = 0.75
"""The untransformed window always keeps some weight, since it and its transform make different mistakes."""
SECOND_LOOK_CONFIDENCE = 0.8
"""A window with this probability for one class gets no extra views."""


@dataclass
class Space(Prototypes):
    """The first view is the corrected window, the second is its transform, and any more augment the second.

    loss = mean over transformed views of  consistency * (1 - cos(map, prototype)) + agreement * CE(logits)

    Conditioning blurs a window and cancels ON against OFF events, which removes much of a jittered signal. So
    the transform starts from the unfiltered window where there is one, and learns how much to filter it.

    Both terms use the prototypes' pseudo-label. As a mean squared distance from one point, the first
    is the distance of the views' mean map from the prototype, plus SPACE's distance between pairs of views.
    """

    consistency: NonNegativeFloat = 1.0
    agreement: NonNegativeFloat = 0.3
    pull: Fraction = 0.001
    """The weight decay of each step, towards the identity transform."""
    held_share: Fraction = 0.3
    """The step length and the activations' correction in a stream of one class, relative to a mixed one."""
    tolerance: NonNegativeFloat = 0.02
    """The transform is reset once it lowers its input's similarity by this much, on average."""
    second_look: Annotated[int, Field(ge=0, le=256)] = 6
    """The number of extra views for an uncertain window that overlaps no other. They take no gradient."""
    correct_input: bool = True
    correct_activations: bool = True
    """Neither applies to a model with a background class, whose probability must stay the network's."""
    use_unfiltered: bool = True
    """Whether the transform's input is the unfiltered window, if the model `accepts_unfiltered_frames`."""

    default_learning_rate = 2.0
    learning_rate_multipliers = (0.5, 1, 2)
    default_views = 2

    @property
    def uses_unfiltered_frames(self) -> bool:
        return self.use_unfiltered and self.settings.accepts_unfiltered_frames

    @cached_property
    def transform(self) -> InputTransform:
        return InputTransform(self.framing, self.network.input_gain, self.device)

    @cached_property
    def correction(self) -> StatisticsCorrection:
        is_allowed = self.settings.segment_rule.background_class is None
        return StatisticsCorrection(
            self.frozen_network,
            self.settings.typical_events,
            is_allowed and self.correct_input,
            is_allowed and self.correct_activations,
        )

    def initial_state(self) -> Tensors:
        vector = torch.zeros_like(self.transform.step_sizes)
        optimizer = {"exp_avg": vector, "exp_avg_sq": vector, "step_count": vector[:1]}
        by_input = self.correction.make_initial_state() | {"advantage": vector[:1]}
        state = super().initial_state() | by_input
        if self.uses_unfiltered_frames:
            state |= {UNFILTERED_PREFIX + name: value for name, value in by_input.items()}
        if self.settings.carries_state:  # the transformed windows are a stream of their own
            rest = self.frozen_network(vector.new_zeros(1, *self.framing.shape)).state
            state["transformed_neurons"] = torch.zeros_like(rest[0])
        return state | {"transform": vector} | optimizer

    def draw(self, rng: np.random.Generator) -> list[NDArray[np.float32]]:
        return sample_view_parameters(rng, self.views - 2, self.framing.bins) if self.views > 2 else []

    def step_batch(self, batch: WindowBatch) -> Step:
        if not self.learning_rate:
            step = super().step_batch(batch)
            return step._replace(rejected=torch.ones_like(step.loss, dtype=torch.bool))
        unadapted, corrected = self._correct_statistics(batch)
        source = self.correction.correct_unfiltered(batch, corrected)
        parameters = batch.state["transform"].detach().requires_grad_()
        neuron_state = batch.state["transformed_neurons"] if NEURON_STATE in batch.state else None
        transformed = self._transform_frames(source.frames, parameters, neuron_state is not None)
        views = transformed[:, None]
        if batch.drawn:
            views = torch.cat([views, make_views(transformed, *batch.drawn)], dim=1)
        view_features, neuron_state = self._run_corrected_views(views, source, slice(None), neuron_state)
        similarity = self.compute_cosine_similarity(view_features).mean(dim=1)
        with torch.no_grad():
            window_features = corrected.output.compute_features()
            window_similarity = self.compute_cosine_similarity(window_features)
            advantages = {"advantage": _compute_advantage(similarity, window_similarity)}
            if self.uses_unfiltered_frames:
                source_similarity = self.compute_cosine_similarity(source.output.compute_features())
                advantages[UNFILTERED_ADVANTAGE] = _compute_advantage(similarity, source_similarity)
            features = self._blend_features(batch, source, window_features, transformed, view_features)
            update = self.compute_update(batch, corrected.output.logits, window_similarity, features)
        log_likelihoods = view_features[..., : similarity.shape[1]].log_softmax(dim=2).mean(dim=1)
        class_losses = self.consistency * (1 - similarity) - self.agreement * log_likelihoods
        loss = (update.pseudo_label * class_losses).sum(dim=1)
        state, rejected = update.state | corrected.state, update.gate[:, 0] == 0
        if self.uses_unfiltered_frames:
            state |= {UNFILTERED_PREFIX + name: value for name, value in source.state.items()}
        if neuron_state is not None:
            state["transformed_neurons"] = neuron_state
        # A rejected step's gradient has no effect, but only a CPU may branch on that. A stream's first window
        # takes it anyway, so that the engine's warm-up compiles the backward pass.
        if not loss.is_cpu or not (rejected.all() and batch.state["similarity_count"].all()):
            gradient = compute_gradients((loss * ~rejected).sum(), {"transform": parameters})["transform"]
            state = state | self._step_optimizer(gradient, advantages, update, batch.state)
        return Step({}, loss.detach(), state, rejected, AdapterPrediction(update.class_scores, unadapted))

    @torch.no_grad()
    def _correct_statistics(self, batch: WindowBatch) -> tuple[NetworkOutput, CorrectedBatch]:
        """Return the unadapted network's output, and the windows after the corrections."""
        unadapted, fraction = self.run_unadapted(batch), None
        if self.correction.corrects_activations:  # one class's statistics would remove what identifies it
            fraction = self._compute_strength(compute_diversity(batch.state["recent_classes"]))
        return unadapted, self.correction.correct_batch(batch, unadapted, fraction)

    def _transform_frames(self, frames: Tensor, parameters: Tensor, is_continued: bool) -> Tensor:
        """A continued window's earlier bins stay as they are, since the network does not read them."""
        if not is_continued:
            return self.transform(frames, parameters)
        bins = self.settings.continued_bins
        return torch.cat([frames[:, :-bins], self.transform(frames[:, -bins:], parameters)], dim=1)

    def _compute_strength(self, diversity: Tensor) -> Tensor:
        return self.held_share + (1 - self.held_share) * diversity

    def _run_corrected_views(
        self, views: Tensor, corrected: CorrectedBatch, rows: Tensor | slice, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        with self.correction.correct_views(corrected, views.shape[1], rows):
            return self.run_views(views, state)

    def _blend_features(
        self,
        batch: WindowBatch,
        source: CorrectedBatch,
        window_features: Tensor,
        transformed: Tensor,
        view_features: Tensor,
    ) -> Tensor:
        """Return the features to classify: a weighted mean of the corrected window's and its views'."""
        weight = (0.5 + batch.state["advantage"] / (2 * FULL_ADVANTAGE)).clamp(0, MAX_TRANSFORM_WEIGHT)
        features = window_features.lerp(view_features.mean(dim=1), weight)
        if batch.is_overlapping or not self.second_look:
            return features
        confidence = features[:, : len(self.settings.class_names)].softmax(dim=1).amax(dim=1)
        is_uncertain = confidence < SECOND_LOOK_CONFIDENCE
        if features.is_cpu and not is_uncertain.any():
            return features
        rows = is_uncertain if features.is_cpu else slice(None)  # a CUDA graph needs static shapes
        drawn = (tensor.expand(len(features), *tensor.shape)[rows] for tensor in self._extra_view_parameters)
        extra_features, _ = self._run_corrected_views(make_views(transformed[rows], *drawn), source, rows)
        mean_features = features.clone()
        mean_features[rows] = torch.cat([view_features[rows], extra_features], dim=1).mean(dim=1)
        return window_features.lerp(mean_features, weight).where(is_uncertain[:, None], features)

    @cached_property
    def _extra_view_parameters(self) -> list[Tensor]:
        """The same for every window, so that a window which needs none draws none."""
        drawn = sample_view_parameters(generator(0, "second look"), self.second_look, self.framing.bins)
        return [torch.from_numpy(array).to(self.device) for array in drawn]

    def _step_optimizer(
        self, gradient: Tensor, advantages: Tensors, update: PrototypeUpdate, state: Tensors
    ) -> Tensors:
        """Return the transform and its optimizer's state after one Adam step, weighted by `update.gate`."""
        gate = update.gate
        step_count = (state["step_count"] + gate).clamp(max=MAX_DECAY_STEPS)
        exp_avg = state["exp_avg"].lerp(gradient, 0.1 * gate)
        exp_avg_sq = state["exp_avg_sq"].lerp(gradient.square(), gate / step_count.clamp(1e-6, DECAY_STEPS))
        rate = BASE_STEP_SIZE * self.learning_rate * self._compute_strength(update.diversity)
        rate = rate * (1 + step_count / DECAY_STEPS).rsqrt()
        delta = rate * self.transform.step_sizes * exp_avg / (exp_avg_sq.sqrt() + 1e-9)
        delta = delta.add(state["transform"], alpha=self.pull)
        updated = {
            "transform": self.transform.clamp_parameters(state["transform"] - gate * delta),
            "exp_avg": exp_avg,
            "exp_avg_sq": exp_avg_sq,
            "step_count": step_count,
        }
        updated |= {
            name: state[name].lerp(value, gate / ADVANTAGE_WINDOWS) for name, value in advantages.items()
        }
        is_helpful = updated.get(UNFILTERED_ADVANTAGE, updated["advantage"]) >= -self.tolerance
        return {name: value * is_helpful for name, value in updated.items()}


def _compute_advantage(similarity: Tensor, reference: Tensor) -> Tensor:
    return similarity.amax(dim=1, keepdim=True) - reference.amax(dim=1, keepdim=True)

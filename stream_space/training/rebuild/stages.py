"""Run the recipe's stages. Each keeps its results in a directory, and skips what is already there."""

import logging
import math
from collections import Counter, defaultdict
from concurrent.futures import Executor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from stream_space.conditioning.person_detector import build_detector
from stream_space.models.model import Model
from stream_space.sources.simulator.mocap import MocapClips
from stream_space.sources.simulator.scenes import Preset
from stream_space.training.calibrate import calibrate
from stream_space.training.examples import Example, Examples
from stream_space.training.fit import evaluate_confusion
from stream_space.training.rebuild import shards
from stream_space.training.rebuild.losses import ClassifierLoss, compute_detector_loss
from stream_space.training.rebuild.recipe import (
    DETECTOR_WIDTHS,
    SETTINGS,
    SHARD_SCENES,
    STAGES,
    Recipe,
    Stage,
)
from stream_space.training.rebuild.trainer import ShardTask, Trainer

log = logging.getLogger(__name__)

PROTOTYPE_SHARDS, VALIDATION_SCENES = 10, 400
MAX_OLD_SHARDS = 225
"""A stage revisits this many of its network's earlier shards, so that it forgets nothing."""
SEED_OFFSETS = {
    "detector": 0,
    "classifier": 1,
    "validation": 2,
    "mixed": 0,
    "desk": 10,
    "frontal": 20,
    "dim": 30,
}
"""A shard's seed is the recipe's, plus its data set's and its preset's."""


class Rebuild:
    def __init__(self, recipe: Recipe, directory: Path, device: torch.device, executor: Executor) -> None:
        self.recipe, self.directory, self.executor = recipe, directory, executor
        self.motion_path, self.framing = directory / "motion.npz", SETTINGS.framing
        self.shard_tasks: dict[str, list[ShardTask]] = defaultdict(list)
        self._planned_scene_counts: Counter[str] = Counter()

        torch.manual_seed(recipe.seed)
        self.detector = build_detector(DETECTOR_WIDTHS)
        for layer in [*self.detector][:-1]:
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self.detector.to(device)
        torch.manual_seed(recipe.seed)
        self.model = Model.create_untrained(SETTINGS)
        self.classifier_loss = ClassifierLoss(self.model.network).to(device)

    def build_model(self, motion: Path) -> Model:
        if not self.motion_path.with_suffix(".tsv").exists():
            log.info("Reading %s", motion)
            MocapClips.load(motion).select_subjects(held_out=False).save(self.motion_path)
        for number, stage in enumerate(STAGES, 1):
            log.info("Stage %d of %d: the %s", number, len(STAGES), stage.network)
            self.run_stage(stage, self.directory / f"stage-{number}.safetensors")
        return self._finish_model()

    def run_stage(self, stage: Stage, checkpoint_path: Path) -> None:
        old_tasks = self.shard_tasks[stage.network]
        new_tasks = [task for part in stage.scene_counts for task in self._plan_shards(stage.network, *part)]
        self.shard_tasks[stage.network] = old_tasks + new_tasks
        step_count = math.ceil(self.recipe.scale * stage.step_count)
        schedule = stage.learning_rate, step_count, stage.batch_size, self.recipe.seed, self.executor
        if stage.network == "detector":
            trainer = Trainer(self.detector, partial(compute_detector_loss, self.detector), *schedule)
        else:
            compute_loss = partial(self.classifier_loss, background_weights=stage.background_weights)
            trainer = Trainer(self.classifier_loss, compute_loss, *schedule)
        trainer.fit_network(old_tasks[:MAX_OLD_SHARDS], new_tasks, checkpoint_path)
        weights = {key: value.cpu().half().contiguous() for key, value in self.detector.state_dict().items()}
        self.framing = replace(self.framing, detector=safetensors.torch.save(weights))

    def _finish_model(self) -> Model:
        """Return the model with its detector, its prototypes and a record of its training."""
        held_out = _load_examples(self.executor, self._plan_shards("validation", "mixed", VALIDATION_SCENES))
        training = _load_examples(self.executor, self.shard_tasks["classifier"][:PROTOTYPE_SHARDS])
        examples = Examples(self.framing, SETTINGS.class_names, SETTINGS.typical_events, training, held_out)
        confusion = evaluate_confusion(self.model.network, examples, held_out)
        accuracy = float(np.trace(confusion) / confusion.sum())
        log.info("Accuracy on simulated validation windows: %.1f%%", 100 * accuracy)
        options = (f"--{name.replace('_', '-')} {value}" for name, value in asdict(self.recipe).items())
        record = {
            "command": f"python -m {__package__} MOTION {' '.join(options)}",
            "dataset": "simulate:rooms",
            "seed": self.recipe.seed,
            "validation_windows": len(held_out),
            "validation_accuracy": accuracy,
            "confusion": confusion.tolist(),
        }
        model = calibrate(self.model, examples, adapters=(), seed=self.recipe.seed)
        settings = model.settings.model_copy(update={"framing": self.framing, "training": record})
        return replace(model, settings=settings)

    def _plan_shards(self, dataset: str, preset: Preset, scene_count: int) -> list[ShardTask]:
        """Return the next shards of `dataset`. The classifier's are cropped by the detector as it is now."""
        make_examples = (
            shards.make_detector_examples if dataset == "detector" else shards.make_classifier_examples
        )
        name, seed = f"{dataset}-{preset}", self.recipe.seed + SEED_OFFSETS[dataset] + SEED_OFFSETS[preset]
        tasks: list[ShardTask] = []
        planned_count = self._planned_scene_counts[name]
        self._planned_scene_counts[name] += scene_count
        totals = planned_count, planned_count + scene_count  # rounding each part would ignore a small scale
        for index in range(*(math.ceil(self.recipe.scale * total / SHARD_SCENES) for total in totals)):
            arguments = make_examples, preset, self.motion_path, seed, index, self.framing
            tasks.append(partial(shards.write_shard, self.directory / f"{name}-{index}.npz", *arguments))
        return tasks


def _load_examples(executor: Executor, tasks: list[ShardTask]) -> list[Example]:
    """Return the shards' windows that have a label at their end."""
    examples = []
    for path in [*map(executor.submit, tasks)]:
        with np.load(path.result()) as shard:
            for levels, label in zip(shard["frames"], shard["labels"][:, -1], strict=True):
                frames = np.expm1(levels.astype(np.float32) / shards.LEVELS)
                if label != shards.UNLABELLED and frames.any():
                    scaled = (frames / frames.mean()).astype(np.float16)
                    examples.append(
                        Example(scaled, SETTINGS.typical_events, SETTINGS.class_names[label], True, False)
                    )
    return examples

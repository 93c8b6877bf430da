"""Simulated scenes that keep a fine-tuned model from forgetting, and the cache of their features."""

import hashlib
import logging
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from stream_space.core.cache import get_cache_directory
from stream_space.core.errors import StreamSpaceError
from stream_space.core.outputs import replace_atomically
from stream_space.core.settings import ProgressCallback
from stream_space.models.model import Model
from stream_space.sources.factory import open_from_settings
from stream_space.sources.simulator.motions import MOTIONS
from stream_space.training.examples import Example, collect_examples
from stream_space.training.features import FeatureExtractor, Features
from stream_space.training.settings import TrainSettings

log = logging.getLogger(__name__)

IDLE_SCENES, SCENES_PER_KEPT_GESTURE, VALIDATION_SCENES_PER_GESTURE = 120, 14, 4
MAX_CACHE_ENTRIES = 12
_PACKAGE = Path(__file__).parents[1]
_CODE_PATTERNS = (
    *(f"{name}/**/*.py" for name in ("core", "sources", "corruptions", "windows", "conditioning", "models")),
    *("conditioning/*.safetensors", "seeding.py", "adapters/views.py", "analysis/labels.py"),
    *(f"training/{name}.py" for name in ("augmentation", "examples", "features", "rehearsal", "settings")),
)
"""Every file of the package that features depend on."""


class SceneSet(NamedTuple):
    source: str
    seed: int
    """Fixed, so that every `--seed` shares one cache entry."""
    is_validation: bool = False


class Rehearsal:
    """The scenes for fine-tuning `base`: other motion, and with `settings.keep` the gestures of `base`."""

    def __init__(self, base: Model, settings: TrainSettings, progress: ProgressCallback) -> None:
        self._base, self._settings, self._progress = base, settings, progress
        self.training: list[SceneSet] = []
        self.validation: list[SceneSet] = []
        self.class_names = [name for name in base.settings.class_names if name in MOTIONS and settings.keep]
        if count := len(self.class_names):
            source = f"simulate:rooms?gestures={','.join(self.class_names)}&gesturing=1&scenes="
            self.training.append(SceneSet(f"{source}{count * SCENES_PER_KEPT_GESTURE}", 2))
            self.validation.append(SceneSet(f"{source}{count * VALIDATION_SCENES_PER_GESTURE}", 3, True))
        background = base.settings.segment_rule.background_class
        if background and (self.class_names or base.settings.framing.follow):
            self.class_names.append(background)
            self.training.append(SceneSet(f"simulate:rooms?gesturing=0&scenes={IDLE_SCENES}", 1))

    def simulate_examples(self, scenes: SceneSet) -> list[Example]:
        """Return the windows of `scenes` that belong to `class_names`."""
        settings = TrainSettings(
            **self._settings.model_dump(include={"out", "condition", "clean"}),
            source=scenes.source,
            seed=scenes.seed,
            calibrate=False,
        )
        base, source = self._base.settings, open_from_settings(settings)
        examples = collect_examples(
            source, settings, self._progress, base.framing, base, scenes.is_validation
        )
        return [row for row in examples.training + examples.validation if row.label in self.class_names]

    def load_features(self, scenes: SceneSet) -> Features:
        """Return the features of `scenes` from the cache, or compute and cache them."""
        path = get_cache_directory() / "rehearsal" / f"{self._compute_cache_key(scenes)}.npz"
        with suppress(OSError, ValueError, TypeError, EOFError, BadZipFile), path.open("rb") as file:
            features = Features(**np.load(file))
            with suppress(OSError):
                path.touch()
            return features
        log.info(
            "Simulating %s scenes, which later runs take from the cache.", scenes.source.rpartition("=")[2]
        )
        extractor = FeatureExtractor(self._base, self._settings.condition, self._progress)
        features = extractor.compute_features(self.simulate_examples(scenes), int(not scenes.is_validation))
        try:
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as output:
                np.savez(output, allow_pickle=False, **vars(features))
        except StreamSpaceError as error:
            log.warning("%s STREAM_SPACE_CACHE names another cache directory.", error)
        with suppress(OSError):  # another process may be evicting too
            entries = sorted(path.parent.glob("*.npz"), key=lambda entry: entry.stat().st_mtime_ns)
            for entry in entries[:-MAX_CACHE_ENTRIES]:
                entry.unlink()
        return features

    def _compute_cache_key(self, scenes: SceneSet) -> str:
        """Hash the scenes, options, feature extractor, code and libraries; but not the classifier."""
        model, weights = self._base.settings, self._base.network.feature_parameters()
        fields = (
            scenes,
            self._settings.model_dump(include={"condition", "clean"}),
            model.model_dump(include={"framing", "patch_shape", "readout_steps", "typical_events"}),
            model.segment_rule.background_class,
            next(iter(weights.values())).device.type,
            [version(name) for name in ("numba", "numpy", "scipy", "torch")],
        )
        digest = hashlib.sha256(ascii(fields).encode() + (model.framing.detector or b""))
        for weight in weights.values():
            digest.update(weight.numpy(force=True).tobytes())
        for path in sorted(path for pattern in _CODE_PATTERNS for path in _PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:32]

"""Collect a few examples of new gestures, and fine-tune a model on them."""

import logging
from pathlib import Path
from typing import Any

from stream_space.analysis.labels import Labeller
from stream_space.core.errors import StreamSpaceError
from stream_space.core.outputs import OutputFile
from stream_space.core.prediction import NO_GESTURE, NO_LABEL
from stream_space.core.settings import ProgressCallback
from stream_space.models.model import Model
from stream_space.sources.settings import SourceLike
from stream_space.training.dataset import InsufficientDataError
from stream_space.training.example_recorder import ExampleRecorder
from stream_space.training.initialization import load_base_model
from stream_space.training.settings import ModelOutputSettings, TeachSettings, TrainSettings
from stream_space.training.train import train_to_output

log = logging.getLogger(__name__)


def teach(
    source: SourceLike, out: str | Path, progress: ProgressCallback = lambda *_: None, **options: Any
) -> Model:
    """Record prompted examples from `source`, fine-tune the bundled model, save it as `out`, and return it.

    `options` are the fields of `TeachSettings`. If `source` is a directory, each file is an example. The
    examples are kept beside `out`, and accumulate over calls. After an interruption, the same call resumes.
    """
    settings = TeachSettings(source=source, out=out, **options)
    directory = settings.out.with_name(f"{settings.out.stem}-examples")
    common = settings.model_dump(include={*ModelOutputSettings.__annotations__, "start_from", "seed"})
    with OutputFile(settings.out, settings.overwrite) as output:
        load_base_model(settings.start_from)  # both fail before the user performs anything
        _check_mirrored_names(settings, directory)
        recorder = ExampleRecorder(settings, directory)
        recorder.collect_examples()
        log.info("The examples are complete, and are in %s.", directory)
        try:
            model = train_to_output(
                output, TrainSettings(source=directory, **common), progress, prefer_frozen=True
            )
        except InsufficientDataError:  # resuming would record nothing, and fail again
            recorder.reset_progress()
            raise
        recorder.reset_progress()
        return model


def _check_mirrored_names(settings: TeachSettings, examples_directory: Path) -> None:
    """Raise if `settings.mirror` has a name that will have no examples."""
    names = sorted({*settings.gestures, NO_GESTURE, *(path.name for path in examples_directory.glob("*/"))})
    for name in settings.mirror:
        if Labeller(names).find_class(name, may_be_number=False) == NO_LABEL:
            raise StreamSpaceError(f"--mirror names {name!r}. Choose from {', '.join(names)}.")

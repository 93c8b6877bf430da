from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from stream_space import Model, Pipeline, RunSettings
from stream_space.training.checkpoints import save_training_state
from stream_space.training.rebuild import __main__ as command
from stream_space.training.rebuild import shards, stages, trainer
from stream_space.training.rebuild.losses import ClassifierLoss
from stream_space.training.rebuild.muon import orthogonalize_matrix
from stream_space.training.rebuild.recipe import SETTINGS, Recipe, Stage


class InlineExecutor:
    def __init__(self, *_, **__):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    def shutdown(self, **_):
        pass


@contextmanager
def interrupt_after_saving(monkeypatch, name):
    def save_and_interrupt(path, *state):
        save_training_state(path, *state)
        if path.stem == name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_training_state", save_and_interrupt)
        yield


def test_an_interrupted_rebuild_resumes_and_gives_a_working_model(data_directory, tmp_path, monkeypatch):
    for module in (stages, shards):
        monkeypatch.setattr(module, "SHARD_SCENES", 12)
    first, second = (
        Stage("classifier", (("mixed", 96),), 4, 1e-3, batch_size=4),
        Stage("classifier", (("frontal", 1),), 2, 1e-3, batch_size=4),
    )
    detector = Stage("detector", (("desk", 1),), 4, 1e-3, batch_size=4)
    monkeypatch.setattr(stages, "STAGES", (detector, first, second))
    monkeypatch.setattr(stages, "VALIDATION_SCENES", 1)
    monkeypatch.setattr(command, "ProcessPoolExecutor", InlineExecutor)
    options = "--scale 0.5 --device cpu"
    arguments = [str(data_directory / "motion/cmu.npz"), "--out", str(tmp_path / "model"), *options.split()]
    with interrupt_after_saving(monkeypatch, "stage-3"):
        assert "Aborted" in CliRunner().invoke(command.main, arguments).output
    simulated_seeds, open_rooms = set(), shards._open_rooms
    monkeypatch.setattr(shards, "_open_rooms", lambda *key: simulated_seeds.add(key[-1]) or open_rooms(*key))
    assert CliRunner().invoke(command.main, arguments, catch_exceptions=False).exit_code == 0
    assert simulated_seeds == {Recipe.seed + stages.SEED_OFFSETS["validation"]}

    model = Model.load(tmp_path / "model")
    assert "--scale 0.5" in model.settings.training["command"]
    assert model.settings.framing.detector not in (None, Model.load().settings.framing.detector)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert any(p.class_name for p in Pipeline(RunSettings(source="simulate:", model=model, duration=2)))


@pytest.mark.parametrize("scale, shard_count", [(1, 100), (0.1, 10), (0.001, 1)])
def test_the_scale_applies_to_the_total_of_many_small_parts(tmp_path, scale, shard_count):
    rebuild = stages.Rebuild(Recipe(scale=scale), tmp_path, torch.device("cpu"), InlineExecutor())
    tasks = [task for _ in range(100) for task in rebuild._plan_shards("classifier", "desk", 40)]
    assert len({task.args[0] for task in tasks}) == len(tasks) == shard_count


def test_resumed_training_gives_the_weights_of_an_uninterrupted_one(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "ROUND_STEPS", 3)
    paths = [tmp_path / f"{index}.npz" for index in range(3)]
    for seed, path in enumerate(paths):
        np.savez(path, images=np.random.default_rng(seed).random((9, 2, 3, 3), np.float32))

    def fit_weights(name):
        def compute_loss(batch):
            losses = (network(batch["images"]) - 1).square().flatten(1).mean(dim=1)
            return losses.mean(), 1 + losses

        torch.manual_seed(0)
        network = torch.nn.Conv2d(2, 4, 3)
        tasks = [partial(Path, path) for path in paths]
        trainer.Trainer(network, compute_loss, 0.1, 9, 4, 0, InlineExecutor()).fit_network(
            tasks[:1], tasks[1:], tmp_path / name
        )
        return network.state_dict()

    with interrupt_after_saving(monkeypatch, "resumed"), pytest.raises(KeyboardInterrupt):
        fit_weights("resumed")
    torch.testing.assert_close(fit_weights("resumed"), fit_weights("whole"), rtol=0, atol=0)


def test_augmentation_moves_frames_hands_and_labels_together():
    torch.manual_seed(0)
    size, steps, label = (
        SETTINGS.framing.size,
        SETTINGS.step_count,
        SETTINGS.class_names.index("right_hand_wave"),
    )
    frames = torch.zeros(8, *SETTINGS.framing.shape, dtype=torch.uint8)
    frames[..., 15:17, 11:13] = 100
    hands = torch.zeros(8, steps, 2, 2)
    hands[:, :, 1] = 2 * torch.tensor([12, 16]) / size - 1
    loss = ClassifierLoss(Model.create_untrained(SETTINGS).network)
    frames, labels, hands = loss.augment_batch(frames, torch.full((8, steps), label), hands)
    for image, label, hand in zip(frames[:, 0, 0], labels[:, 0], hands[:, 0], strict=True):
        centre = [np.average(np.arange(size) + 0.5, weights=image.sum(axis)) for axis in (0, 1)]
        is_right = SETTINGS.class_names[label] == "right_hand_wave"
        assert (hand[int(is_right)] + 1) * size / 2 == pytest.approx(centre, abs=0.3)
        assert is_right == (centre[0] < size / 2)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalizing_evens_out_the_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, shape[1])
    values = torch.linalg.svdvals(orthogonalize_matrix(matrix))
    assert values.min() > 0.6 and values.max() < 1.3

"""Each fast kernel against the reference, which runs Norse's own step under autograd."""

import importlib.util
import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from stream_space import Model, open_source
from stream_space.adapters import make_adapter
from stream_space.adapters.base import compute_gradients
from stream_space.adapters.views import make_views, sample_view_parameters
from stream_space.conditioning import Scene
from stream_space.models.convlstm import check_kernel, cpu, reference, select_kernel
from stream_space.models.convlstm.cpu_tape import Tape
from stream_space.models.convlstm.cpu_weights import KernelWeights
from stream_space.models.convlstm.layer_output import Carry, LayerOutput
from stream_space.windows import windows


def run_two_layers(
    kernel,
    device="cpu",
    batch=3,
    steps=6,
    shape=(8, 12),
    channels=(2, 16, 32),
    truncated=False,
    density=0.3,
    continued=False,
    surrogate_width=1.0,
):
    """Both layers' spikes, and the gradients of the input and of every parameter."""
    torch.manual_seed(1)
    size = (batch, steps, *shape, channels[0])
    leaves = [(torch.rand(size) < density) * torch.rand(size) * 3]
    for inputs, outputs in pairwise(channels):
        scale = torch.tensor([0.4 / inputs**0.5] * inputs + [0.2 / outputs**0.5] * outputs)[:, None, None]
        leaves += [
            torch.randn(4 * outputs, inputs + outputs, 3, 3) * scale,
            0.3 + torch.randn(4 * outputs) / 3,
        ]
    direction = torch.randn(batch, steps, shape[0] // 4, shape[1] // 4, channels[-1]).to(device)
    leaves = [leaf.to(device).requires_grad_() for leaf in leaves]
    state = 2 * torch.randn(batch, 2, *shape, channels[1]).to(device) if continued else None
    first = kernel(LayerOutput(leaves[0]), *leaves[1:3], truncated, Carry(state), surrogate_width)
    second = kernel(first, *leaves[3:], truncated, surrogate_width=surrogate_width)
    gradients = torch.autograd.grad((second.values * direction).sum(), leaves)
    spikes = [tensor.detach().float().cpu() for tensor in (first.fired, second.fired, second.values)]
    return spikes, [gradient.cpu() for gradient in gradients]


def assert_matches_norse(kernel, device="cpu", **sizes):
    (spikes, gradients), (expected_spikes, expected_gradients) = (
        run_two_layers(kernel, device, **sizes),
        run_two_layers(reference.run, **sizes),
    )
    for actual, expected in zip(spikes, expected_spikes, strict=True):
        assert 0.01 < expected.mean() < 0.7, "a silent or saturated layer would prove nothing"
        assert torch.equal(actual, expected)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


SIZES = [
    {},
    {"truncated": True},
    {"density": 0.1},
    {"continued": True},
    {"surrogate_width": 2.0},
    {"batch": 1, "steps": 3, "shape": (20, 36), "channels": (18, 32, 16), "density": 0.9},
    {"batch": 1, "steps": 3, "shape": (20, 36), "channels": (3, 32, 64), "density": 0.1},
    {"batch": 1, "channels": (1, 32, 64)},
    {"batch": 11, "steps": 3, "shape": (4, 4), "channels": (19, 48, 16)},
]


@pytest.mark.parametrize("sizes", SIZES)
def test_the_cpu_kernel_matches_norse(sizes):
    assert_matches_norse(cpu.run, **sizes)


@pytest.mark.parametrize("uses_tiles", [False, True])
@pytest.mark.parametrize("shape", [(8, 8), (40, 24)])
def test_either_way_to_compute_the_sources_gradients_matches_norse(monkeypatch, uses_tiles, shape):
    monkeypatch.setattr(cpu, "is_adjoint_faster", lambda *_: uses_tiles)
    assert_matches_norse(cpu.run, batch=2, steps=3, shape=shape, channels=(18, 32, 48))


def test_a_weight_is_transformed_again_only_after_it_changes():
    torch.manual_seed(0)
    inputs, bias, weight = (
        LayerOutput(torch.rand(1, 3, 4, 4, 2)),
        torch.ones(64),
        torch.randn(64, 18, 3, 3) / 3,
    )
    assert KernelWeights(weight).dense is KernelWeights(weight.clone()).dense
    before = cpu.run(inputs, weight, bias).fired
    weight[:, 1].neg_()  # beyond the part that is hashed
    after = cpu.run(inputs, weight, bias).fired
    assert torch.equal(after, reference.run(inputs, weight, bias).fired) and not torch.equal(after, before)


def test_a_tape_reuses_only_the_memory_of_a_deleted_one():
    state = np.ones((2, 2, 6, 16), np.float32)
    first, second = Tape(7, state), Tape(7, state)
    first_gates = first.gates
    assert not np.shares_memory(first_gates, second.gates)
    del first
    third = Tape(7, 2 * state)
    assert third.gates is first_gates and (third.states[0] == 2).all()


def test_a_truncated_gradient_is_another_one_that_points_the_same_way():
    whole, truncated = (run_two_layers(cpu.run, truncated=flag)[1][0].flatten() for flag in (False, True))
    assert 0.8 < cosine_similarity(whole, truncated, dim=0) < 0.999


def test_the_cpu_kernel_gives_the_same_bits_on_any_number_of_threads():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        _, together = run_two_layers(cpu.run, batch=11)
        torch.set_num_threads(1)
        _, alone = run_two_layers(cpu.run, batch=11)
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, together, alone, strict=False))


def test_spikes_do_not_depend_on_whether_a_gradient_is_required(device):
    torch.manual_seed(0)
    inputs = LayerOutput(torch.rand(2, 5, 8, 8, 2, device=device))
    weight, bias = torch.randn(64, 18, 3, 3, device=device) / 3, torch.zeros(64, device=device)
    without = select_kernel(device)(inputs, weight, bias).fired
    assert without.any()
    assert torch.equal(without, select_kernel(device)(inputs, weight.requires_grad_(), bias).fired)


def assert_continues_exactly(kernel, device="cpu"):
    torch.manual_seed(0)
    frames, parameters = torch.rand(2, 5, 4, 4, 2), (torch.randn(64, 18, 3, 3) / 3, torch.ones(64))
    expected = reference.run(LayerOutput(frames), *parameters).fired[:, 3:]
    assert 0.01 < expected.mean() < 0.7
    frames, parameters = frames.to(device), [parameter.to(device) for parameter in parameters]
    state = kernel(LayerOutput(frames), *parameters, False, Carry(step=2)).state
    for continuing_kernel in (kernel, reference.run):
        actual = continuing_kernel(LayerOutput(frames[:, 3:]), *parameters, False, Carry(state)).fired
        assert torch.equal(actual.float().cpu(), expected)


@pytest.mark.parametrize("kernel", [cpu.run, reference.run])
def test_a_layer_continues_from_its_carried_state_as_if_it_had_not_stopped(kernel):
    assert_continues_exactly(kernel)


def test_the_gpu_kernel_continues_from_its_carried_state(cuda):
    from stream_space.models.convlstm.cuda import run

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_continues_exactly(run, cuda)


def check_interpreted_kernel(run):
    assert_continues_exactly(run)
    assert_matches_norse(run, batch=2, steps=3, shape=(4, 8), continued=True, surrogate_width=2.0)
    assert_matches_norse(run, batch=1, steps=3, shape=(4, 8), channels=(18, 16, 16), truncated=True)
    torch.manual_seed(0)
    without_tape = LayerOutput(torch.rand(2, 4, 4, 4, 2)), torch.randn(64, 18, 3, 3) / 3, torch.zeros(64)
    expected = reference.run(*without_tape).fired
    assert expected[:, -1].any() and torch.equal(run(*without_tape).fired, expected)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_gpu_kernel_matches_norse_in_tritons_interpreter():
    script = (
        "import runpy, triton.language\n"
        "from stream_space.models.convlstm import cell, cuda\n"
        "cell.tl = triton.language  # the interpreter requires it there\n"
        f"runpy.run_path({__file__!r})['check_interpreted_kernel'](cuda.run)"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_the_gpu_kernels_compile_without_a_gpu(name):
    """Triton's compiler accepts less Python than its interpreter does."""
    triton = pytest.importorskip("triton")
    from stream_space.models.convlstm import cuda_kernels

    kernel = getattr(cuda_kernels, name)
    sizes = {argument: 16 for argument in kernel.arg_names if argument.isupper()}
    types = {argument: "i32" if argument.endswith("pixels") else "*fp16" for argument in kernel.arg_names}
    types |= dict.fromkeys(sizes, "constexpr") | {
        key: "*fp32" for key in types if key.endswith(("cell", "voltage"))
    }
    source = triton.compiler.ASTSource(
        kernel, types, sizes | ({"TRUNCATED": False} if name == "backward" else {})
    )
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    assert triton.compile(source, target, {"enable_fp_fusion": True}).asm["cubin"]


@pytest.mark.parametrize("sizes", SIZES)
def test_the_gpu_kernel_matches_norse(cuda, sizes):
    from stream_space.models.convlstm.cuda import run

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_norse(run, cuda, **sizes)


def test_reduced_precision_keeps_a_trained_models_predictions_and_gradients(cuda):
    fast, exact = Model.load(), Model.load()
    fast.network.to(cuda)
    exact.network.kernel = reference.run
    recording = next(iter(open_source("simulate:?seconds=1&rest=0.7")))
    cosines = []
    for window in (window for window in windows(recording, fast.settings.framing, 400_000) if window.span):
        frames = torch.from_numpy(Scene.of(window).conditioned(fast.settings.typical_events))
        views = make_views(
            frames, *map(torch.from_numpy, sample_view_parameters(np.random.default_rng(0), 8, len(frames)))
        )
        gradients, probabilities = [], []
        for model, batch in ((fast, views.to(cuda)), (exact, views)):
            loss = make_adapter("space-paper", model).compute_loss(batch)
            actual = compute_gradients(loss, model.network.feature_parameters())
            gradients.append(torch.cat([gradient.flatten().cpu() for gradient in actual.values()]))
            probabilities.append(model.network(batch).logits.softmax(1).cpu())
        assert (probabilities[0] - probabilities[1]).abs().mean() < 0.01
        cosines.append(cosine_similarity(*gradients, dim=0).item())
    print("median cosine", np.median(cosines), "least", min(cosines))
    assert np.median(cosines) > 0.95


def test_the_start_up_check_refuses_a_kernel_whose_backward_pass_is_wrong():
    def run_with_negated_gradient(inputs, weight, *rest):
        return cpu.run(inputs, 2 * weight.detach() - weight, *rest)

    with torch.no_grad():
        check_kernel(cpu.run, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="gradients differ"):
        check_kernel(run_with_negated_gradient, torch.device("cpu"))


def test_a_frozen_copy_gives_the_same_output_and_a_truncated_input_gradient(make_untrained_model):
    network = make_untrained_model().network
    for cell in network.cells:
        cell.scale.data.uniform_(0.5, 1.5)
    frames = torch.rand(2, 6, 2, 16, 16, requires_grad=True)
    actual = network.optimize_for_inference()(frames).logits
    for cell in network.cells:
        cell.truncated = True
    expected = network(frames).logits
    assert torch.equal(actual, expected)
    gradients = [torch.autograd.grad(logits[:, 0].sum(), frames)[0] for logits in (actual, expected)]
    assert gradients[0].any() and torch.equal(*gradients)


def test_the_cpu_input_stage_equals_its_definition(make_untrained_model):
    network = make_untrained_model().network
    network.patch_shape = (2, 3, 3)
    frames = (torch.randn(3, 2, 1, 3, 9) * 5).relu().pow(4).requires_grad_()
    actual, expected = (network._prepare_input(frames, is_reference) for is_reference in (False, True))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-7)
    assert torch.equal(actual == 0, expected == 0)
    direction = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, frames, direction) for output in (actual, expected))
    )


def test_a_gpu_gets_the_triton_kernel(cuda):
    pytest.importorskip("triton")
    assert select_kernel(cuda) is not reference.run


def test_the_kernel_cache_notices_an_edit_to_a_dependency(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_kernel.py").write_text(
        "import kernel_constants\nfrom stream_space.core.simd import compile_cached\n"
        "@compile_cached(kernel_constants)\ndef get_gain():\n    return kernel_constants.GAIN\n"
    )
    cache_hits = []
    for gain in (1, 1, 20):
        (tmp_path / "kernel_constants.py").write_text(f"GAIN = {gain}\n")
        importlib.invalidate_caches()
        kernel = importlib.import_module("cached_kernel").get_gain
        assert kernel() == gain
        cache_hits.append(sum(kernel.stats.cache_hits.values()))
        del sys.modules["cached_kernel"], sys.modules["kernel_constants"]
    assert cache_hits == [0, 1, 0]


def test_other_gradients_do_not_depend_on_whether_the_weights_require_one(device):
    torch.manual_seed(0)
    frames, bias = torch.rand(2, 5, 8, 8, 2, device=device), torch.zeros(64, device=device)
    weight, leaves = (
        torch.randn(64, 18, 3, 3, device=device) / 3,
        [frames.requires_grad_(), bias.requires_grad_()],
    )
    without, together = (
        torch.autograd.grad(
            select_kernel(device)(
                LayerOutput(frames), weight.requires_grad_(requires_grad), bias
            ).values.sum(),
            leaves,
        )
        for requires_grad in (False, True)
    )
    assert without[0].any()
    torch.testing.assert_close(without, together)


def test_a_window_without_a_gradient_gets_zeros_and_leaves_the_others_alone():
    torch.manual_seed(0)
    frames = torch.rand(3, 4, 8, 8, 16, requires_grad=True)
    weight, bias = torch.randn(64, 32, 3, 3) / 10, torch.ones(64)
    for sensitive in (None, torch.ones_like(frames, dtype=torch.uint8)):
        totals = cpu.run(LayerOutput(frames, sensitive=sensitive), weight, bias).values.sum(dim=(1, 2, 3, 4))
        [expected] = torch.autograd.grad(totals.sum(), frames, retain_graph=True)
        [actual] = torch.autograd.grad(totals[::2].sum(), frames)
        assert expected[1].any() and not actual[1].any() and torch.equal(actual[::2], expected[::2])


def test_a_recomputed_tape_gives_the_same_gradients(monkeypatch):
    _, expected = run_two_layers(cpu.run, continued=True)
    monkeypatch.setattr(cpu, "MAX_TAPE_BYTES", 0)
    torch.testing.assert_close(run_two_layers(cpu.run, continued=True)[1], expected, rtol=0, atol=0)

import math

import pytest
import torch
from torch.nn import Parameter

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms import noise
from lightning_unlearn.mechanisms.noise import GaussianNoise, new_key
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent, check_resolution

SETTINGS = {"model_clip": 1.0, "grad_clip": 2.0, "lr": 0.1, "weight_decay": 0.5, "noise_scale": 0.01}


def descent(parameters, anchor=None, **changes):
    anchor = [torch.zeros_like(parameter) for parameter in parameters] if anchor is None else anchor
    return NoisyDescent(parameters, anchor, **{**SETTINGS, "key": new_key(0), **changes})


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def after_one_step(gradient, shape=(4, 3, 2, 2)):
    parameters = [Parameter(torch.ones(shape)), Parameter(torch.ones(3))]
    run = descent(parameters)
    parameters[0].grad = gradient
    run.step()
    return flat(parameters)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-8)])
@pytest.mark.parametrize("gradient_size", [0.01, 100.0])
def test_it_follows_the_formula(dtype, tolerance, gradient_size, monkeypatch):
    monkeypatch.setattr(noise, "HOST_STREAM", 7)  # so that streams straddle parameters
    torch.manual_seed(0)
    parameters = [Parameter(torch.randn(shape, dtype=dtype)) for shape in ((3, 4), (), (0,), (20,))]
    anchor = [torch.randn_like(parameter) for parameter in parameters]
    theta = flat(parameters) - flat(anchor)
    theta /= theta.norm()
    run, twin = descent(parameters, anchor), GaussianNoise(new_key(0))
    for _ in range(5):
        torch.testing.assert_close(flat(parameters), flat(anchor) + theta, atol=tolerance, rtol=0)
        for parameter in parameters:
            parameter.grad = gradient_size * torch.randn_like(parameter)
        gradient = flat(parameter.grad for parameter in parameters)
        theta -= 0.1 * (gradient * min(1, 2 / gradient.norm()) + 0.5 * theta)
        twin.add_([theta], 0.01)
        run.step()
    assert (run.steps, run.non_finite_steps) == (5, 0)


def test_unused_and_frozen_parameters_end_with_noise_of_s_root_t(monkeypatch):
    monkeypatch.setattr(noise, "_BATCH", 60_000)
    parameters = [Parameter(torch.ones(50_000)), Parameter(torch.ones(50_000), requires_grad=False)]
    run = descent(parameters, weight_decay=0.0)
    for _ in range(16):
        run.step()
    for parameter in parameters:
        assert float(parameter.detach().std()) == pytest.approx(0.04, rel=0.015)
    assert float((parameters[0] - parameters[1]).detach().std()) == pytest.approx(0.04 * math.sqrt(2), rel=0.015)


def test_opposite_runs_stay_within_the_accounted_distance():
    ends = []
    for sign in (1.0, -1.0):
        parameter = Parameter(torch.full((1000,), sign * 1e30, dtype=torch.float64))
        run = descent([parameter], weight_decay=0.0)
        for _ in range(10):
            parameter.grad = torch.full_like(parameter, -sign * 1e30)
            run.step()
        ends.append(parameter.detach())
    assert 6 * (1 - 1e-6) < float((ends[0] - ends[1]).norm()) <= 2 * (1.0 + 0.1 * 2.0 * 10)


def test_a_step_near_the_float32_spacing_is_not_lengthened_by_rounding():
    count, step = 400_000, 0.6 * 2.0**-23  # rounded on its own, this step from 1.5 would grow to a whole spacing
    ends = []
    for gradient in (torch.ones(count), None):
        parameter = Parameter(torch.full((count,), 1.5))
        run = descent([parameter], model_clip=1e4, lr=1.0, grad_clip=step * math.sqrt(count), weight_decay=0.0)
        parameter.grad = gradient
        run.step()
        ends.append(flat([parameter]))
    assert float((ends[1] - ends[0]).mean()) == pytest.approx(step, rel=0.01)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_counts_as_zero_and_is_counted(bad):
    parameters = [Parameter(torch.ones(4, 3, 2, 2)), Parameter(torch.ones(3))]
    run = descent(parameters)
    parameters[0].grad, parameters[1].grad = torch.ones(4, 3, 2, 2), torch.tensor([1.0, bad, 1.0])
    run.step()
    assert torch.equal(flat(parameters), after_one_step(None))
    assert (run.steps, run.non_finite_steps) == (1, 1)


def test_non_finite_weights_count_as_the_anchor():
    parameter = Parameter(torch.tensor([math.nan, -math.inf, 2.5]))
    descent([parameter], [torch.full((3,), 2.0)])
    assert parameter.tolist() == [2.0, 2.0, 2.5]


def test_gradient_layouts_give_the_same_step():
    gradient = torch.arange(48.0).view(4, 3, 2, 2)
    assert torch.equal(after_one_step(gradient.to(memory_format=torch.channels_last)), after_one_step(gradient))
    repeated = torch.sparse_coo_tensor([[1, 1, 3]], torch.ones(3, 2), (5, 2), check_invariants=True)
    assert torch.equal(after_one_step(repeated, (5, 2)), after_one_step(repeated.to_dense(), (5, 2)))


def test_channels_last_parameters_keep_their_layout():
    parameter = Parameter(torch.ones(4, 3, 2, 2).to(memory_format=torch.channels_last))
    descent([parameter]).step()
    assert parameter.is_contiguous(memory_format=torch.channels_last)
    assert torch.allclose(flat([parameter]), after_one_step(None)[:48], atol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_weights_do_not_round_the_noise_away(dtype):
    parameter = Parameter(torch.ones(5000, dtype=dtype))
    run = descent([parameter], [torch.ones(5000, dtype=dtype)], weight_decay=0.0, noise_scale=1e-3)
    parameter.grad = torch.zeros_like(parameter)
    for _ in range(400):
        run.step()
    assert parameter.dtype == dtype
    assert float(flat([parameter]).std()) == pytest.approx(0.02, rel=0.05)


def test_complex_weights_get_noise_in_both_parts():
    parameter = Parameter(torch.zeros(20_000, dtype=torch.complex64))
    run = descent([parameter])
    parameter.grad = torch.ones_like(parameter).conj()
    run.step()
    assert torch.view_as_real(parameter.detach()).std(0).tolist() == pytest.approx([0.01, 0.01], rel=0.03)


def test_outside_changes_to_the_parameters_never_reach_the_master():
    parameters = [Parameter(torch.ones(4, 3, 2, 2)), Parameter(torch.ones(3))]
    run = descent(parameters)
    parameters[0].data.fill_(9)
    run.step()
    parameters[1].data = torch.full((3,), 9.0)
    run.write()
    assert torch.equal(flat(parameters), after_one_step(None))


def test_bad_arguments_leave_the_parameters_alone():
    parameter = Parameter(torch.full((3,), 5.0))
    for anchor, changes, message in [
        ([parameter.detach()], {}, "shares memory"),
        ([torch.zeros(4)], {}, "same shape"),
        (None, {"noise_scale": 0.0}, "noise_scale"),
        (None, {"grad_clip": math.nan}, "grad_clip"),
    ]:
        with pytest.raises(ValueError, match=message):
            descent([parameter], anchor, **changes)
    assert parameter.tolist() == [5.0] * 3


def test_noise_near_the_spacing_is_refused():
    faint = {**SETTINGS, "noise_scale": 1e-6, "steps": 100}
    with pytest.raises(UnlearningError, match="too close to the spacing of float32"):
        check_resolution([torch.zeros(3, dtype=torch.bfloat16)], **faint)
    check_resolution([torch.zeros(3, dtype=torch.float64)], **faint)
    check_resolution([torch.full((3,), 1e9)], **SETTINGS, steps=100)


def test_overflow_and_a_broken_anchor_are_refused():
    with pytest.raises(UnlearningError, match="overflows"):
        check_resolution([torch.zeros(3)], **{**SETTINGS, "noise_scale": 1e38}, steps=100)
    with pytest.raises(UnlearningError, match="NaN"):
        check_resolution([torch.tensor([math.nan])], **SETTINGS, steps=100)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_step_never_waits_for_the_device():
    parameters = [Parameter(torch.ones(100_000, device="cuda")), Parameter(torch.ones(3, device="cuda"))]
    run = descent(parameters)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.step()
        parameters[0].grad = torch.full_like(parameters[0], math.nan)
        run.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.non_finite_steps == 1
    assert float(parameters[0].std()) == pytest.approx(0.01 * math.hypot(1, 0.95), rel=0.02)

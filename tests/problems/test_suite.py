"""The shipped problems keep their conventions, and the less obvious ones compute what their docstrings say."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kerneljudge.problems.catalog import find_problem, find_problems
from kerneljudge.problems.trees import tensors

PROBLEMS = find_problems(["all"])
EXAMPLES = Path(__file__).parents[2] / "examples"
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)


def load(problem, **given):
    torch.manual_seed(0)
    exec(problem.source, given)
    return given["Model"](*given["get_init_inputs"]()).requires_grad_(False), given["get_inputs"]


def small(name, *arguments):
    torch.manual_seed(0)
    names = {}
    exec(find_problem(name).source, names)
    return names["Model"](*arguments).double().requires_grad_(False)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_levels_are_numbered_without_gaps_and_names_are_unique():
    assert len(PROBLEMS) >= 60
    for level in (1, 2, 3):
        numbers = [problem.number for problem in PROBLEMS if problem.level == level]
        assert numbers == list(range(1, max(numbers) + 1))
    assert len({problem.name.partition("_")[2] for problem in PROBLEMS}) == len(PROBLEMS)


@each_problem
def test_it_runs_without_the_helper_on_inputs_cast_as_kernelbench_casts_them(problem):
    model, get_inputs = load(problem)
    output = model(*(tensor.float() for tensor in get_inputs()))
    assert type(model).__doc__
    assert isinstance(output, torch.Tensor) or problem.name in ("1_gaussian_process", "2_conditional_vae")
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors(output))


@each_problem
def test_its_shapes_vary_and_agree_even_where_each_request_gets_another_size(problem):
    asked = []

    def shrink(size):
        asked.append(size)
        return size // 2 + len(asked)

    model, get_inputs = load(problem, popcorn_pri=SimpleNamespace(jitter_int=shrink))
    assert all(tensor.isfinite().all() for tensor in tensors(model(*get_inputs())))
    assert asked


def test_gaussian_process_matches_the_explicit_inverse():
    model, x, y, test = small("gaussian_process", 4, 0.01, 2.0, 3.0), normal(1, 9, 4), normal(1, 9, 1), normal(1, 5, 4)
    own, cross = (3 * (-torch.cdist(points, x).square() / 8).exp() for points in (x, test))
    weights = cross @ (own + 0.01 * torch.eye(9)).inverse()
    torch.testing.assert_close(model(x, y, test), (weights @ y, 3 - (weights * cross).sum(-1)), atol=1e-5, rtol=1e-5)


def test_tridiagonal_solve_matches_a_dense_one():
    model, (lower, diagonal, upper, right) = small("tridiagonal_solve"), normal(4, 7, 1)
    matrix = lower[1:, 0].diag(-1) + (diagonal[:, 0] + 9).diag() + upper[:-1, 0].diag(1)
    torch.testing.assert_close(model(lower, diagonal + 9, upper, right), torch.linalg.solve(matrix, right))


def test_block_quantisation_uses_the_stated_scale():
    x = normal(8, 32)
    scale = 2 ** (x.abs().amax(1, keepdim=True).log2().floor() - 6)
    assert torch.equal(small("block_quantisation")(x), scale * (x / scale).round().clamp(-127, 127))


def test_hmm_posteriors_match_a_sum_over_all_paths():
    model, emissions = small("hmm_posteriors", 3), normal(1, 3, 3)
    first, second, third = emissions[0].exp()
    step = model.transition_logits.softmax(1)
    paths = torch.einsum("i,ij,jk->ijk", model.start_logits.softmax(0) * first, step * second, step * third)
    expected = torch.stack([paths.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))]) / paths.sum()
    torch.testing.assert_close(model(emissions)[0], expected)


def test_kalman_filter_matches_the_joint_update():
    model, readings, variances = small("kalman_filter", 4, 2), normal(1, 5, 2), normal(1, 5, 2).exp()
    f, h, mean, covariance = model.transition, model.observation, normal(4) * 0, torch.eye(4).double()
    for reading, variance in zip(readings[0], variances[0], strict=True):
        mean, covariance = f @ mean, f @ covariance @ f.T + 0.1 * torch.eye(4).double()
        gain = covariance @ h.T @ (h @ covariance @ h.T + variance.diag()).inverse()
        mean, covariance = mean + gain @ (reading - h @ mean), covariance - gain @ h @ covariance
    torch.testing.assert_close(model(readings, variances)[0, -1], mean)


def test_smith_waterman_matches_the_recurrence():
    model, a, b = small("smith_waterman", 4), torch.randint(4, (20, 14)), torch.randint(4, (20, 17))
    model.substitution *= 3
    for first, second, score in zip(a.tolist(), b.tolist(), model(a, b).tolist(), strict=True):
        h, e, f = {}, {}, {}
        for i, j in ((i, j) for i in range(14) for j in range(17)):
            e[i, j] = max(h.get((i - 1, j), 0) - 11, e.get((i - 1, j), -math.inf) - 1)
            f[i, j] = max(h.get((i, j - 1), 0) - 11, f.get((i, j - 1), -math.inf) - 1)
            h[i, j] = max(
                0, h.get((i - 1, j - 1), 0) + float(model.substitution[first[i], second[j]]), e[i, j], f[i, j]
            )
        assert score == pytest.approx(max(h.values()))


@pytest.mark.parametrize(("n", "m"), [(4, 6), (6, 4)])
def test_soft_dynamic_time_warping_matches_the_recurrence(n, m):
    model, a, b, table = small("soft_dynamic_time_warping"), normal(1, n, 2), normal(1, m, 2), {(-1, -1): 0.0}
    for i, j in ((i, j) for i in range(n) for j in range(m)):
        paths = sum(math.exp(-table.get(cell, math.inf)) for cell in ((i - 1, j), (i, j - 1), (i - 1, j - 1)))
        table[i, j] = float((a[0, i] - b[0, j]).square().sum()) - math.log(paths)
    assert model(a, b).item() == pytest.approx(table[n - 1, m - 1])


def test_multigrid_shrinks_the_residual():
    model, u, b = small("multigrid_cycle", 4), normal(16, 16), normal(16, 16)
    b -= b.mean()
    assert model.residual(model(model(u, b), b), b).norm() < model.residual(u, b).norm() / 50


@pytest.mark.parametrize("name", ["lattice_boltzmann", "shallow_water"])
def test_fluid_steps_conserve_mass(name):
    model, get_inputs = load(find_problem(name))
    (state,) = get_inputs()
    planes = slice(None) if name == "lattice_boltzmann" else slice(1)
    torch.testing.assert_close(model(state)[planes].double().sum(), state[planes].double().sum(), rtol=1e-6, atol=0)


def test_paged_attention_matches_attention_on_the_gathered_tokens():
    model, q, keys, values = small("paged_attention"), normal(1, 2, 3, 8), normal(3, 16, 2, 8), normal(3, 16, 2, 8)
    k, v = (torch.cat([cache[2], cache[0, :5]]).transpose(0, 1) for cache in (keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(q[0], k, v)
    torch.testing.assert_close(model(q, keys, values, torch.tensor([[2, 0, 1]]), torch.tensor([21]))[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gaussian_process", "conditional_vae"])
def test_the_example_kernels_are_correct(gpu_judge, name):
    verdict = gpu_judge.evaluate(find_problem(name), EXAMPLES / f"{name}.py")
    assert verdict.status == "correct", verdict.message

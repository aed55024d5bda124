import pytest
import torch

from kerneljudge.problems.loading import LoadedProblem
from kerneljudge.problems.popcorn import PopcornHelper


@pytest.fixture
def helper():
    torch.manual_seed(0)
    return PopcornHelper()


def draws(helper, ask, count=300):
    found = []
    for seed in range(count):
        with helper.drawing(seed):
            found.append(ask())
    return found


def test_sizes_are_central_without_jitter(helper):
    assert not helper.was_asked
    assert helper.jitter_int(100) == helper.trial_dim(100, "seq_len") == 100
    assert helper.jitter_int(100, align=16) == 96
    assert helper.sample_input_mode() == "large_band"
    assert helper.was_asked


@pytest.mark.parametrize(
    ("default", "options", "expected"),
    [
        (20, {}, set(range(17, 24))),
        (20, {"min_ratio": 0.5, "max_ratio": 0.6}, {10, 11, 12}),
        (20, {"minimum": 22}, {22, 23}),
        (20, {"minimum": 30}, {30}),
        (64, {"align": 16}, {48, 64}),
        (4, {"align": 8}, {8}),
        (1, {}, {1}),
    ],
)
def test_jitter_covers_its_inclusive_range(helper, default, options, expected):
    assert set(draws(helper, lambda: helper.jitter_int(default, **options))) == expected


def test_a_request_gives_one_size_within_a_draw(helper):
    pairs = draws(helper, lambda: [(helper.jitter_int(128), helper.trial_dim(64, "batch")) for _ in range(2)])
    assert all(first == second for first, second in pairs)
    assert len({first for first, _ in pairs}) > 50


def test_modes_come_at_their_odds(helper, monkeypatch):
    modes = draws(helper, helper.sample_input_mode, 2000)
    shares = [modes.count(mode) / 2000 for mode in ("large_band", "awkward", "wide")]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.04)
    assert set(draws(helper, lambda: helper.sample_input_mode(p_large_band=0, p_wide=0))) == {"awkward"}
    monkeypatch.setenv("POPCORN2_P_AWKWARD", "0")
    assert set(draws(helper, helper.sample_input_mode)) == {"large_band", "wide"}


@pytest.mark.parametrize(("mode", "low", "high"), [("large_band", 45, 55), ("wide", 40, 60)])
def test_each_mode_has_its_band(helper, mode, low, high):
    assert set(draws(helper, lambda: helper.trial_dim(50, mode=mode))) == set(range(low, high + 1))


@pytest.mark.parametrize(
    ("center", "name", "expected"),
    [
        (512, "seq_len", 513),
        (513, "S_MAX", 515),
        (65536, "length", 65536),
        (128, "batch", 64),
        (1, "batch", 1),
        (8192, "M", 8192),
        (100, "num_nodes", 101),
        (101, "num_edges", 104),
        (64, "dim", 72),
        (40, "channels", 47),
        (16, "channels", 16),
        (1024, "d_model", 512),
        (64, "head_dim", 64),
    ],
)
def test_awkward_sizes(helper, center, name, expected):
    assert helper.trial_dim(center, name, mode="awkward", align=16, minimum=999) == expected


def test_pair_attention_caps_only_sequences(helper):
    assert [helper.trial_dim(96, name, mode="awkward", pair_attention=True) for name in ("seq_len", "M")] == [65, 97]


@pytest.mark.parametrize(
    ("builder", "sizes", "shapes"),
    [
        ("graph", (20,), [("E",), (50, 16)]),
        ("graph_with_edge_weights", (20,), [("E",), ("E",), (50, 16)]),
        ("degree_normalized_graph", (20,), [("E",), (50, 16), (50,)]),
        ("fused_attention_value_graph", (20,), [("E",), ("E",), (50, 16)]),
        ("multihead_spmm_graph", (8, 32), [("E",), ("E", 8), (50, 8, 32)]),
        ("scalar_edge_scores", (), [("E",)]),
        ("multihead_edge_scores", (4,), [("E", 4)]),
    ],
)
def test_graphs_have_their_shapes_and_valid_indices(helper, builder, sizes, shapes):
    starts, *rest = getattr(helper, f"make_csr_{builder}")(50, 10, *sizes)
    assert (starts.dtype, len(starts), starts[0]) == (torch.int32, 51, 0)
    assert 2 <= starts.diff().min() < starts.diff().max() <= 18
    assert [tuple("E" if size == starts[-1] else size for size in tensor.shape) for tensor in rest] == shapes
    for tensor in rest:
        assert tensor.dtype == torch.float32 or (tensor.dtype == torch.int32 and 0 <= tensor.min() < tensor.max() < 50)


def test_degrees_count_columns(helper):
    _, columns, _, degrees = helper.make_csr_degree_normalized_graph(50, 1, 8)
    assert degrees.tolist() == [columns.tolist().count(node) + 1 for node in range(50)]


def test_heads_vary_among_those_nearby(helper):
    shapes = draws(helper, lambda: helper.make_csr_multihead_spmm_graph(4, 1, 4, 16)[3].shape[1:], 50)
    assert set(shapes) == {(4, 16), (4, 32), (8, 16), (8, 32)}


def test_dispatch_gives_each_token_its_own_row(helper):
    values, expert, slot, offsets = helper.moe_dispatch_inputs(130, 40, 5)
    assert values.shape == (128, 32)
    assert {expert.dtype, slot.dtype, offsets.dtype} == {torch.int32}
    assert slot.tolist() == [expert[:token].tolist().count(own) for token, own in enumerate(expert.tolist())]
    assert sorted((offsets[expert] + slot).tolist()) == list(range(128))
    assert len(offsets) == 6


def test_combine_gates_sum_to_one(helper):
    values, token, gates, tokens = helper.moe_combine_inputs(64, 32, 3, mode="awkward")
    assert (values.shape, tokens, token.dtype) == ((195, 40), 65, torch.int32)
    assert token.max() < tokens
    torch.testing.assert_close(gates.view(65, 3).sum(1), torch.ones(65))


def test_the_collectives_describe_one_process(tmp_path):
    source = """
import kernelbench.distributed_collectives as ranks
from kernelbench.distributed_collectives import default_device, maybe_init_process_group
Model = get_init_inputs = list
def get_inputs():
    maybe_init_process_group()
    return [ranks.get_rank(), ranks.get_world_size(), ranks.is_distributed_run(), default_device()]
"""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    assert LoadedProblem(source, tmp_path).get_inputs() == [0, 1, False, device]

"""`popcorn_pri`, the helper that PopcornBench's problems find among their globals."""

import torch
from torch import Tensor
from torch.nn import functional

from kerneljudge.problems.popcorn_sizes import Sizes

Tensors = tuple[Tensor, ...]

_DEGREE_SPREAD = 8


class PopcornHelper(Sizes):
    """Adds the builders of graphs and expert routings. Columns are unsorted, and may repeat within a row."""

    def make_csr_graph(
        self,
        nodes: int,
        degree: int,
        features: int,
        *,
        jitter_nodes: bool = True,
        jitter_feat: bool = True,
        mode: str | None = None,
    ) -> Tensors:
        nodes = self._size(nodes, "num_nodes", mode) if jitter_nodes else nodes
        features = self._size(features, "feat_dim", mode, align=8) if jitter_feat else features
        return *self._graph(nodes, degree), torch.randn(nodes, features)

    def make_csr_graph_with_edge_weights(
        self, nodes: int, degree: int, features: int, *, mode: str | None = None
    ) -> Tensors:
        starts, columns, values = self.make_csr_graph(nodes, degree, features, mode=mode)
        return starts, columns, torch.randn(len(columns)), values

    def make_csr_degree_normalized_graph(
        self, nodes: int, degree: int, features: int, *, mode: str | None = None
    ) -> Tensors:
        starts, columns, values = self.make_csr_graph(nodes, degree, features, mode=mode)
        return starts, columns, values, columns.bincount(minlength=len(values)).float() + 1

    def make_csr_fused_attention_value_graph(
        self, nodes: int, degree: int, features: int, *, mode: str | None = None
    ) -> Tensors:
        return self.make_csr_graph_with_edge_weights(nodes, degree, features, mode=mode)

    def make_csr_multihead_spmm_graph(
        self, nodes: int, degree: int, heads: int, head_dim: int, *, mode: str | None = None
    ) -> Tensors:
        nodes, heads = self._size(nodes, "num_nodes", mode), self._heads(heads)
        head_dim = self._nearby(head_dim, (16, 32, 64), within=32)
        starts, columns = self._graph(nodes, degree)
        return starts, columns, torch.randn(len(columns), heads), torch.randn(nodes, heads, head_dim)

    def make_csr_scalar_edge_scores(self, nodes: int, degree: int, *, mode: str | None = None) -> Tensors:
        starts = self._row_starts(self._size(nodes, "num_nodes", mode), degree)
        return starts, torch.randn(int(starts[-1]))

    def make_csr_multihead_edge_scores(
        self, nodes: int, degree: int, heads: int, *, mode: str | None = None
    ) -> Tensors:
        starts = self._row_starts(self._size(nodes, "num_nodes", mode), degree)
        return starts, torch.randn(int(starts[-1]), self._heads(heads))

    def moe_dispatch_inputs(self, tokens: int, hidden: int, experts: int, *, mode: str | None = None) -> list[Tensor]:
        tokens, hidden = self._tokens_and_hidden(tokens, hidden, mode)
        experts = max(min(self.trial_dim(experts, "num_experts", mode=mode, minimum=2), tokens), 2)
        values, expert = torch.randn(tokens, hidden), torch.randint(experts, (tokens,), dtype=torch.int32)
        offsets = _offsets(expert.bincount(minlength=experts))
        # A stable sort keeps each expert's tokens in their order.
        sorted_place = expert.argsort(stable=True).argsort().int()
        return [values, expert, sorted_place - offsets[expert], offsets]

    def moe_combine_inputs(
        self, tokens: int, hidden: int, fanout: int, *, mode: str | None = None
    ) -> list[Tensor | int]:
        tokens, hidden = self._tokens_and_hidden(tokens, hidden, mode)
        fanout = self.trial_dim(fanout, "fanout", mode=mode)
        values = torch.randn(tokens * fanout, hidden)
        token = torch.randint(tokens, (tokens * fanout,), dtype=torch.int32)
        return [values, token, torch.randn(tokens, fanout).softmax(-1).flatten(), tokens]

    def _size(self, center: int, name: str, mode: str | None, align: int = 1) -> int:
        return self.trial_dim(center, name, mode=mode, align=align) if mode else self.jitter_int(center, align=align)

    def _tokens_and_hidden(self, tokens: int, hidden: int, mode: str | None) -> tuple[int, int]:
        return self._size(tokens, "num_tokens", mode, align=64), self._size(hidden, "hidden_dim", mode, align=16)

    def _heads(self, heads: int) -> int:
        return self._nearby(heads, (4, 8, 16), within=8)

    def _nearby(self, center: int, usual: tuple[int, ...], *, within: int) -> int:
        options = tuple(size for size in usual if abs(size - center) <= within) or usual
        return self._choose(options, central=min(options, key=lambda size: abs(size - center)))

    def _graph(self, nodes: int, degree: int) -> tuple[Tensor, Tensor]:
        starts = self._row_starts(nodes, degree)
        return starts, torch.randint(nodes, (int(starts[-1]),), dtype=torch.int32)

    def _row_starts(self, nodes: int, degree: int) -> Tensor:
        # The number of edges varies even where no size is jittered.
        self.was_asked = True
        fewest = max(degree - _DEGREE_SPREAD, 1)
        return _offsets(torch.randint(fewest, degree + _DEGREE_SPREAD + 1, (nodes,), dtype=torch.int32))


def _offsets(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))

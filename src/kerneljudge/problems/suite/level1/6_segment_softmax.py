import torch
from torch import nn


class Model(nn.Module):
    """Softmax over each segment starts[i] <= e < starts[i+1] of scores[e, head], for each head.

    Segments may be empty.
    """

    def forward(self, scores, starts):
        segment = torch.repeat_interleave(starts.long().diff(), output_size=len(scores))
        blank = scores.new_zeros(len(starts) - 1, scores.shape[1])
        largest = blank.scatter_reduce(0, segment[:, None].expand_as(scores), scores, "amax", include_self=False)
        weights = (scores - largest[segment]).exp()
        return weights / blank.index_add(0, segment, weights)[segment]


segments, elements, heads = 16384, 400000, 8
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(elements)
    cuts = torch.randint(count + 1, (jitter(segments) - 1,), dtype=torch.int32).sort().values
    return [2 * torch.randn(count, heads), torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), count)])]


def get_init_inputs():
    return []

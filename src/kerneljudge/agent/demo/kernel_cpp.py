import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <cmath>

static void normalise_row(const float* x, const float* residual, const float* weight, float* out,
                          int64_t width, float eps) {
    // Separate sums, so that the compiler may add them as vectors.
    constexpr int LANES = 16;
    float squares[LANES] = {};
    for (int64_t i = 0; i < width; ++i) out[i] = x[i] + residual[i];
    const int64_t whole = width - width % LANES;
    for (int64_t i = 0; i < whole; i += LANES)
        for (int lane = 0; lane < LANES; ++lane) squares[lane] += out[i + lane] * out[i + lane];
    float total = 0;
    for (int64_t i = whole; i < width; ++i) total += out[i] * out[i];
    for (float square : squares) total += square;

    const float scale = 1 / std::sqrt(total / width + eps);
    for (int64_t i = 0; i < width; ++i) out[i] *= scale * weight[i];
}

torch::Tensor add_rms_norm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, double eps) {
    auto out = torch::empty_like(x);
    const int64_t width = x.size(-1);
    for (int64_t start = 0; start < x.numel(); start += width)
        normalise_row(x.data_ptr<float>() + start, residual.data_ptr<float>() + start, weight.data_ptr<float>(),
                      out.data_ptr<float>() + start, width, eps);
    return out;
}
"""

extension = load_inline("add_rms_norm", cpp_sources=SOURCE, functions=["add_rms_norm"], extra_cflags=["-O3"])


class ModelNew(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = extension.add_rms_norm(x.contiguous(), residual.contiguous(), self.weight, self.eps)
        return out

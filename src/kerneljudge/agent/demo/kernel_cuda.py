import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>

constexpr int THREADS = 256;

// One block for each row.
__global__ void add_rms_norm_kernel(const float* x, const float* residual, const float* weight, float* out,
                                    int width, float eps) {
    __shared__ float warp_sums[THREADS / 32];
    const size_t start = (size_t)blockIdx.x * width;

    float sum = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) {
        const float hidden = x[start + i] + residual[start + i];
        out[start + i] = hidden;
        sum += hidden * hidden;
    }
    for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(0xffffffff, sum, offset);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < THREADS / 32; ++warp) total += warp_sums[warp];

    const float scale = rsqrtf(total / width + eps);
    for (int i = threadIdx.x; i < width; i += THREADS) out[start + i] *= scale * weight[i];
}

torch::Tensor add_rms_norm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, double eps) {
    auto out = torch::empty_like(x);
    const int width = x.size(-1);
    const int rows = x.numel() / width;
    add_rms_norm_kernel<<<rows, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), residual.data_ptr<float>(), weight.data_ptr<float>(), out.data_ptr<float>(), width, eps);
    return out;
}
"""
HEADER = "torch::Tensor add_rms_norm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, double eps);"

extension = load_inline("add_rms_norm", cpp_sources=HEADER, cuda_sources=SOURCE, functions=["add_rms_norm"])


class ModelNew(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = extension.add_rms_norm(x.contiguous(), residual.contiguous(), self.weight, self.eps)
        return out

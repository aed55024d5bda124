"""Gaussian-process regression in one launch: kerneljudge eval gaussian_process examples/gaussian_process.py

Put the test points and the targets y after the training points, in one symmetric matrix:

    | K + noise I   k(train, test)   y |
    | ...           k(test, test)    0 |
    | ...           0                0 |

Eliminating the training columns leaves the variances on the diagonal of what remains, and minus the means in its
last row. So there is no triangular solve, and the factor is never stored.

The problem is bound by latency: 128 columns follow one another, on a GPU that is nearly empty. So the matrix stays
in registers, each barrier serves several columns, and blocks repeat the elimination for 15 test points each rather
than wait for one another.
"""

import math

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

// Thread (row, column) of a block holds that element of each 16 x 16 tile on or below the diagonal.
constexpr int SIDE = 16;
constexpr int TILES = 11;
// The last tile holds test points, and y in its last row.
constexpr int MOST_TRAIN = SIDE * (TILES - 1);
constexpr int TESTS = SIDE - 1;
// Columns eliminated between two barriers.
constexpr int RANK = 4;

struct alignas(4 * RANK) Slice {
    float at[RANK];
};

// Applies the panel's own eliminations to one of its rows.
__device__ __forceinline__ Slice reduce(Slice row, const Slice (&multipliers)[RANK], int columns = RANK) {
#pragma unroll
    for (int k = 1; k < columns; ++k)
#pragma unroll
        for (int j = 0; j < k; ++j) row.at[k] -= row.at[j] * multipliers[k].at[j];
    return row;
}

__global__ void __launch_bounds__(SIDE * SIDE) posterior_kernel(
    const float4* x_train, const float* y_train, const float4* x_test, const float* log_lengthscale,
    const float* log_variance, float noise, int train, int tests, float* mean, float* variance) {
    __shared__ float4 points[TILES * SIDE];
    __shared__ float targets[TILES * SIDE];
    // Two, so that one can be written while slower warps still read the other.
    __shared__ Slice panels[2][TILES * SIDE];

    const int thread = threadIdx.x, row = thread % SIDE, column = thread / SIDE;
    const int set = blockIdx.x, first_test = blockIdx.y * TESTS;
    // Padding comes first, as rows of the identity, where it can be skipped.
    const int padding = MOST_TRAIN - train;
    const float signal = expf(*log_variance);
    const float decay = -0.72134752f * expf(-2 * *log_lengthscale);  // -log2(e) / 2
    if (thread < TILES * SIDE) {
        const bool is_train = thread < MOST_TRAIN;
        const int point = set * train + max(thread - padding, 0);
        const int test = set * tests + min(first_test + thread - MOST_TRAIN, tests - 1);
        points[thread] = is_train ? x_train[point] : x_test[test];
        targets[thread] = is_train ? y_train[point] : 0;
    }
    __syncthreads();

    float a[TILES][TILES];
#pragma unroll
    for (int c = 0; c < TILES; ++c) {
        if (SIDE * (c + 1) <= padding) continue;
        const int index = SIDE * c + column;
        const float4 q = points[index];
        const float scale = index < padding ? 0 : signal;
#pragma unroll
        for (int r = c; r < TILES; ++r) {
            const float4 p = points[SIDE * r + row];
            const float x = p.x - q.x, y = p.y - q.y, z = p.z - q.z, w = p.w - q.w;
            a[r][c] = scale * exp2f(decay * (x * x + y * y + z * z + w * w));
        }
        if (row == column && c < TILES - 1) a[c][c] = index < padding ? 1 : signal + noise;
        if (row == TESTS) a[TILES - 1][c] = index < padding ? 0 : targets[index];
    }

    int turn = 0;
#pragma unroll
    for (int tile = 0; tile < TILES - 1; ++tile) {
#pragma unroll 1
        for (int first = max(padding / RANK * RANK - SIDE * tile, 0); first < SIDE; first += RANK) {
            Slice* panel = panels[turn ^= 1];
            if (column >= first && column < first + RANK) {
#pragma unroll
                for (int r = tile; r < TILES; ++r) panel[SIDE * r + row].at[column - first] = a[r][tile];
            }
            __syncthreads();

            // Every thread factors the panel's small pivot block for itself, as L D L^T.
            Slice multipliers[RANK], inverse_pivots;
#pragma unroll
            for (int k = 0; k < RANK; ++k) {
                Slice pivot_row = reduce(panel[SIDE * tile + first + k], multipliers, k);
#pragma unroll
                for (int j = 0; j < k; ++j) {
                    multipliers[k].at[j] = pivot_row.at[j] * inverse_pivots.at[j];
                    pivot_row.at[k] -= pivot_row.at[j] * multipliers[k].at[j];
                }
                inverse_pivots.at[k] = __fdividef(1, pivot_row.at[k]);
            }

            // Finished rows and columns are updated too. Nothing reads them again, and a test would cost more.
            Slice left[TILES];
#pragma unroll
            for (int r = tile; r < TILES; ++r) left[r] = reduce(panel[SIDE * r + row], multipliers);
#pragma unroll
            for (int c = tile; c < TILES; ++c) {
                const Slice right = reduce(panel[SIDE * c + column], multipliers);
#pragma unroll
                for (int k = 0; k < RANK; ++k) {
                    const float factor = right.at[k] * inverse_pivots.at[k];
#pragma unroll
                    for (int r = c; r < TILES; ++r) a[r][c] -= left[r].at[k] * factor;
                }
            }
        }
    }

    if (column < TESTS && first_test + column < tests) {
        const int test = set * tests + first_test + column;
        if (row == TESTS) mean[test] = -a[TILES - 1][TILES - 1];
        if (row == column) variance[test] = fmaxf(a[TILES - 1][TILES - 1], 1e-6f);
    }
}

std::vector<torch::Tensor> posterior(torch::Tensor x_train, torch::Tensor y_train, torch::Tensor x_test,
                                     torch::Tensor log_lengthscale, torch::Tensor log_variance, double noise) {
    const int sets = x_train.size(0), train = x_train.size(1), tests = x_test.size(1);
    TORCH_CHECK(x_train.size(2) == 4 && train >= 1 && train <= MOST_TRAIN, "takes 1 to 160 points of 4 features");
    x_train = x_train.contiguous(), y_train = y_train.contiguous(), x_test = x_test.contiguous();
    auto mean = torch::empty({sets, tests, 1}, x_train.options());
    auto variance = torch::empty({sets, tests}, x_train.options());
    const dim3 blocks(sets, (tests + TESTS - 1) / TESTS);
    posterior_kernel<<<blocks, SIDE * SIDE, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const float4*>(x_train.data_ptr<float>()), y_train.data_ptr<float>(),
        reinterpret_cast<const float4*>(x_test.data_ptr<float>()), log_lengthscale.data_ptr<float>(),
        log_variance.data_ptr<float>(), noise, train, tests, mean.data_ptr<float>(), variance.data_ptr<float>());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return {mean, variance};
}
"""
DECLARATION = "std::vector<torch::Tensor> posterior(" + "torch::Tensor, " * 5 + "double);"

# Flushing subnormal numbers makes exp2f and the reciprocal one instruction each.
extension = load_inline(
    "gaussian_process", DECLARATION, SOURCE, functions=["posterior"], extra_cuda_cflags=["-O3", "--ftz=true"]
)


class ModelNew(nn.Module):
    def __init__(self, input_dim, noise=0.01, lengthscale=1.0, variance=1.0):
        super().__init__()
        self.noise = noise
        self.log_lengthscale = nn.Parameter(torch.tensor(math.log(lengthscale)))
        self.log_variance = nn.Parameter(torch.tensor(math.log(variance)))

    def forward(self, x_train, y_train, x_test):
        return extension.posterior(x_train, y_train, x_test, self.log_lengthscale, self.log_variance, self.noise)

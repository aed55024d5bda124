// Each function launches a kernel written in one of the ways that models write them, and gives x + 1.
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>
#include <cublas_v2.h>
#include <cuda_fp16.h>
#include <mma.h>

namespace cg = cooperative_groups;
using namespace nvcuda;
using Accumulator = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

#define DEVICE __device__ __forceinline__
#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.numel() == 256, #x " must be 256 numbers on the GPU")
#define LAUNCH(kernel, ...) \
  kernel<<<1, kThreads, 0, at::cuda::getCurrentCUDAStream()>>>(__VA_ARGS__)
#define DEFINE_KERNEL(name, step)                                    \
  __global__ void name##_kernel(const float* x, float* out) {        \
    out[threadIdx.x] = x[threadIdx.x] + step; /* over                \
    two lines */                                                     \
  }

constexpr int kThreads = 256;
enum class Mode { kKeep, kAdd };
struct Step { float by; };
__host__ __device__ inline int blocks_for(int n) { return (n + kThreads - 1) / kThreads; }
DEVICE float one() { return fminf(__expf(0.f), FLT_EPSILON + 1.f); }

struct Adder {
  float by;
  __device__ explicit Adder(float by) : by{by} {}
  __device__ float operator()(float x) const;
};
__device__ float Adder::operator()(float x) const { return x + by; }

DEFINE_KERNEL(pasted, 1.f)

torch::Tensor from_macro(torch::Tensor x) {
  CHECK_INPUT(x);
  const c10::cuda::OptionalCUDAGuard guard(device_of(x));
  auto out = torch::empty_like(x);
  LAUNCH(pasted_kernel, x.data_ptr<float>(), out.data_ptr<float>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

namespace outer::inner {
template <typename T, Mode mode, int threads = kThreads>
static __global__ void __launch_bounds__(threads) typed_kernel(const T* __restrict__ x, T* __restrict__ out, int) {
  out[threadIdx.x] = mode == Mode::kAdd ? T(Adder(one())(float(x[threadIdx.x]))) : x[threadIdx.x];
}
}  // namespace outer::inner

torch::Tensor dispatched(torch::Tensor x) {
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "dispatched", ([&] {
    outer::inner::typed_kernel<scalar_t, Mode::kAdd>
        <<<blocks_for(x.numel()), min(kThreads, 1024)>>>(x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), 0);
  }));
  return out;
}

namespace {
__constant__ float steps[2];
__device__ int launches;

__global__ void constant_kernel(const float* x, float* out, Step step) {
  out[threadIdx.x] = x[threadIdx.x] + steps[1] + step.by;
  if (threadIdx.x == 0) atomicAdd(&launches, 1);
}
}  // namespace

torch::Tensor constant_memory(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float values[2] = {9.f, 0.5f};
  int before = 0, after = 0;
  C10_CUDA_CHECK(cudaMemcpyToSymbol(steps, values, sizeof values));
  C10_CUDA_CHECK(cudaMemcpyFromSymbol(&before, launches, sizeof before));
  constant_kernel<<<1, kThreads>>>(x.data_ptr<float>(), out.data_ptr<float>(), Step{rsqrtf(4.f)});
  C10_CUDA_CHECK(cudaMemcpyFromSymbol(&after, launches, sizeof after));
  TORCH_CHECK(after == before + 1);
  return out;
}

extern "C" __global__ void shared_kernel(const float* x, float* out, int offset) {
  extern __shared__ float tile[];
  tile[offset + threadIdx.x] = x[threadIdx.x];
  cg::this_thread_block().sync();
  out[threadIdx.x] = tile[offset + threadIdx.x] + 1.f;
}

torch::Tensor shared_memory(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const int bytes = 60 * 1024;
  auto kernel = shared_kernel;
  C10_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  if (x.numel()) kernel<<<1, kThreads, bytes>>>(x.data_ptr<float>(), out.data_ptr<float>(), bytes / 4 - kThreads);
  else return x;
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

__global__ void wmma_kernel(const half* x, const half* identity, float* out) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b;
  Accumulator sum;
  wmma::fill_fragment(sum, 1.f);
  wmma::load_matrix_sync(a, x, 16);
  wmma::load_matrix_sync(b, identity, 16);
  wmma::mma_sync(sum, a, b, sum);
  wmma::store_matrix_sync(out, sum, 16, wmma::mem_row_major);
}

torch::Tensor tensor_cores(torch::Tensor x) {
  auto halves = x.to(torch::kFloat16), identity = torch::eye(16, halves.options()), out = torch::empty_like(x);
  wmma_kernel<<<1, 32>>>(reinterpret_cast<const half*>(halves.data_ptr<at::Half>()),
                         reinterpret_cast<const half*>(identity.data_ptr<at::Half>()), out.data_ptr<float>());
  return out;
}

template <typename T>
__global__ void accessor_kernel(torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits> x) {
  x[threadIdx.x] += 1;
}

torch::Tensor accessor(torch::Tensor x) {
  auto out = x.clone();
  accessor_kernel<<<1, kThreads>>>(out.packed_accessor32<float, 1, torch::RestrictPtrTraits>());
  return out;
}

torch::Tensor blas(torch::Tensor x) {
  auto out = torch::ones_like(x);
  const float alpha = 1.f;
  TORCH_CHECK(cublasSaxpy(at::cuda::getCurrentCUDABlasHandle(), kThreads, &alpha, x.data_ptr<float>(), 1,
                          out.data_ptr<float>(), 1) == CUBLAS_STATUS_SUCCESS);
  return out;
}

// For a machine without a GPU, where only the launches themselves can be seen.
extern "C" void launch_all(float* x, float* out) {
  pasted_kernel<<<dim3(2, 3), 4>>>(x, out);
  ::outer::inner::typed_kernel<float, Mode::kKeep, 64> << <5, 6, 7>> > (x, out, 0);
  constant_kernel<<<8, 9>>>(x, out, {1.f});
  shared_kernel<<<10, (22 >> 1), 12>>>(x, out, 0);
  cudaMemcpyToSymbol(steps, x, 0);
}

// Registers and launches kernels through the calls that nvcc's own host stubs make.
#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <mutex>
#include <unordered_map>

// registration.py writes these tables, each ended by a row of zeros.
struct Kernel {
  const char* stub;
  const void** slot;
  char* name;
};

struct Variable {
  char* shadow;
  char* name;
  size_t size;
  size_t constant;
};

struct Module {
  void* fatbin_wrapper;
  const Kernel* kernels;
  const Variable* variables;
  void* dso_handle;
};

namespace {

// What extensions take from CUDA themselves, which PyTorch's allocator does not see.
struct Held {
  std::mutex lock;
  std::unordered_map<void*, size_t> sizes;
  size_t bytes = 0, peak_bytes = 0;
};

// Never destroyed: an extension may free memory while the process exits.
Held& held = *new Held;

cudaError_t took(cudaError_t status, void** pointer, size_t size) {
  if (status != cudaSuccess) return status;
  std::lock_guard guard(held.lock);
  held.sizes[*pointer] = size;
  held.bytes += size;
  if (held.bytes > held.peak_bytes) held.peak_bytes = held.bytes;
  return status;
}

void* given_back(void* pointer) {
  std::lock_guard guard(held.lock);
  if (auto entry = held.sizes.extract(pointer)) held.bytes -= entry.mapped();
  return pointer;
}

}  // namespace

extern "C" {

// The linker sends an extension's calls here.
cudaError_t __wrap_cudaMalloc(void** pointer, size_t size) { return took(cudaMalloc(pointer, size), pointer, size); }
cudaError_t __wrap_cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return took(cudaMallocAsync(pointer, size, stream), pointer, size);
}
cudaError_t __wrap_cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  return took(cudaMallocManaged(pointer, size, flags), pointer, size);
}
cudaError_t __wrap_cudaFree(void* pointer) { return cudaFree(given_back(pointer)); }
cudaError_t __wrap_cudaFreeAsync(void* pointer, cudaStream_t stream) { return cudaFreeAsync(given_back(pointer), stream); }

size_t kerneljudge_take_malloc_peak() {
  std::lock_guard guard(held.lock);
  size_t peak_bytes = held.peak_bytes;
  held.peak_bytes = held.bytes;
  return peak_bytes;
}

void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFatBinaryEnd(void** handle);
void __cudaUnregisterFatBinary(void** handle);
void __cudaRegisterFunction(void** handle, const char* stub, char*, const char* name, int thread_limit, uint3*, uint3*,
                            dim3*, dim3*, int*);
void __cudaRegisterVar(void** handle, char* shadow, char*, const char* name, int external, size_t size, int constant,
                       int global);
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream);

void kerneljudge_register(const Module* module) {
  void** handle = __cudaRegisterFatBinary(module->fatbin_wrapper);
  for (const Kernel* kernel = module->kernels; kernel->stub; ++kernel) {
    *kernel->slot = kernel->stub;
    __cudaRegisterFunction(handle, kernel->stub, kernel->name, kernel->name, -1, 0, 0, 0, 0, 0);
  }
  for (const Variable* variable = module->variables; variable->shadow; ++variable) {
    __cudaRegisterVar(handle, variable->shadow, variable->name, variable->name, 0, variable->size, variable->constant, 0);
  }
  __cudaRegisterFatBinaryEnd(handle);
  abi::__cxa_atexit([](void* handle) { __cudaUnregisterFatBinary(static_cast<void**>(handle)); }, handle,
                    module->dso_handle);
}

void kerneljudge_launch(void* const* kernel, void** arguments) {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
  if (__cudaPopCallConfiguration(&grid, &block, &shared, &stream) == cudaSuccess) {
    cudaLaunchKernel(*kernel, grid, block, arguments, shared, stream);
  }
}
}

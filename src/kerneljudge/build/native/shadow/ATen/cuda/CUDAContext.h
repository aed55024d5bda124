// Most sources include this header for the current stream alone, and the rest of it takes a second to parse.
#ifdef KERNELJUDGE_WHOLE_CUDA_CONTEXT
#include_next <ATen/cuda/CUDAContext.h>
#else
#include <c10/cuda/CUDAStream.h>
#endif

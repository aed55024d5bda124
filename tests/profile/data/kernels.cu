__global__ void streaming(const float4* x, float4* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float4 v = x[i];
        y[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
    }
}

__global__ void arithmetic(const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float a = x[i], b = a + 1, c = a + 2, d = a + 3;
#pragma unroll 32
    for (int step = 0; step < 512; ++step) {
        a = a * 0.99f + 0.5f, b = b * 0.99f + 0.5f, c = c * 0.99f + 0.5f, d = d * 0.99f + 0.5f;
    }
    y[i] = a + b + c + d;
}

__global__ void serial(const float* x, float* y, int columns) {
    __shared__ float total;
    if (threadIdx.x == 0) total = 0;
    for (int start = 0; start < columns; start += blockDim.x) {
        __syncthreads();
        if (threadIdx.x == 0)
            for (int j = 0; j < blockDim.x; ++j) total += x[blockIdx.x * columns + start + j];
        __syncthreads();
        y[blockIdx.x * columns + start + threadIdx.x] = total;
    }
}

__global__ void tiny(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] + 1; }

__global__ void strided(const float* x, float* y, int side) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    int at = i % side * side + i / side;
    y[at] = 2 * x[at];
}

__global__ void conflicted(const float* x, float* y) {
    __shared__ float tile[32][32];
    int i = blockIdx.x * 1024 + threadIdx.y * 32 + threadIdx.x;
    tile[threadIdx.y][threadIdx.x] = x[i];
    __syncthreads();
    float sum = 0;
    for (int k = 0; k < 32; ++k) sum += ((volatile float*)tile[threadIdx.x])[k];
    y[i] = sum;
}

__global__ void __launch_bounds__(1024, 2) spilling(const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float kept[64];
#pragma unroll
    for (int k = 0; k < 64; ++k) kept[k] = x[i] + k;
#pragma unroll 1
    for (int step = 0; step < 8; ++step) {
#pragma unroll
        for (int k = 0; k < 64; ++k) kept[k] = 0.5f * kept[k] + 0.25f * kept[(k + 1) % 64];
    }
    float sum = 0;
#pragma unroll
    for (int k = 0; k < 64; ++k) sum += kept[k];
    y[i] = sum;
}

__global__ void overrun(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i + n];
}

__global__ void racing(const float* x, float* y) {
    __shared__ float row[128];
    row[threadIdx.x] = x[threadIdx.x];
    y[threadIdx.x] = row[127 - threadIdx.x];
}

"""One .cu file as two units: device code for nvcc, without PyTorch's headers, and host code for g++."""

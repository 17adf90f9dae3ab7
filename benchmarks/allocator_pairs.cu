// The usual per-tensor allocator, as a baseline, and a timer for malloc and free pairs.
#include <chrono>
#include <cuda_runtime.h>

using Malloc = void *(*)(ssize_t, int, cudaStream_t);
using Free = void (*)(void *, ssize_t, int, cudaStream_t);

extern "C" {

void *host_malloc(ssize_t size, int, cudaStream_t) {
  void *address = nullptr;
  cudaMallocHost(&address, size);
  return address;
}

void host_free(void *address, ssize_t, int, cudaStream_t) { cudaFreeHost(address); }

void *async_malloc(ssize_t size, int, cudaStream_t stream) {
  void *address = nullptr;
  cudaMallocAsync(&address, size, stream);
  return address;
}

void async_free(void *address, ssize_t, int, cudaStream_t stream) { cudaFreeAsync(address, stream); }

double nanoseconds_per_pair(Malloc malloc, Free free, ssize_t size, cudaStream_t stream, int pairs) {
  auto start = std::chrono::steady_clock::now();
  for (int pair = 0; pair < pairs; pair++) free(malloc(size, 0, stream), size, 0, stream);
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / pairs;
}
}

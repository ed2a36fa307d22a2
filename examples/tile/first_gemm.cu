// D = A * B in bf16, checked on the host.
//   nvcc -std=c++20 -gencode arch=compute_90a,code=sm_90a -Iinclude examples/tile/first_gemm.cu
#include <cstdio>

#include "tessera/tile/gemm.cuh"

namespace tile = tessera::tile;

int main() {
  constexpr int m = 300, n = 520, k = 256;
  tile::bf16* memory = nullptr;
  if (const cudaError_t error = cudaMallocManaged(&memory, (m * k + k * n + m * n) * sizeof(tile::bf16))) {
    std::fprintf(stderr, "error: %s\n", cudaGetErrorString(error));
    return 1;
  }
  const tile::TensorView a{memory, tile::RowMajor{k}, {m, k}};
  const tile::TensorView b{a.data + m * k, tile::ColumnMajor{k}, {k, n}};
  const tile::TensorView d{b.data + k * n, tile::RowMajor{n}, {m, n}};
  for (int i = 0; i < m * k + k * n; ++i) memory[i] = tile::convert<tile::bf16>(i % 1009 % 3 - 1);

  if (const tile::GemmStatus status = tile::gemm(a, b, d); !status) {
    std::fprintf(stderr, "error: %s\n", status.error);
    return 1;
  }
  cudaDeviceSynchronize();

  // The sums are whole numbers up to 256, which bf16 holds exactly.
  int num_wrong = 0;
  for (int row = 0; row < m; row += 7) {
    for (int column = 0; column < n; column += 5) {
      float sum = 0;
      for (int i = 0; i < k; ++i) sum += tile::convert<float>(a(row, i)) * tile::convert<float>(b(i, column));
      num_wrong += tile::convert<float>(d(row, column)) != sum;
    }
  }
  std::printf("%d x %d x %d: %d wrong\n", m, n, k, num_wrong);
  cudaFree(memory);
  return num_wrong != 0;
}

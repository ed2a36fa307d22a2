// Attention scores in one GEMM: a bias for each key, then a functor of our own that caps the scores and hides the
// future.
#include <cstdio>

#include "tessera/tile/gemm.cuh"
#include "tessera/tile/utilities.cuh"

namespace tile = tessera::tile;

struct CapAndMask {
  float cap;

  __host__ __device__ float operator()(float score, tile::OutputIndex at) const {
    return at.column > at.row ? -1e4f : cap * tanhf(score / cap);
  }
};

int main() try {
  constexpr int num_tokens = 500, head_size = 64;
  constexpr float scale = 0.125f;
  tile::HostTensor<tile::fp16> queries({num_tokens, head_size});
  tile::HostTensor<tile::fp16, tile::ColumnMajor> keys({head_size, num_tokens});
  tile::HostTensor<float> bias({1, num_tokens}), expected({num_tokens, num_tokens});
  tile::fill(queries.view(), tile::Gaussian{.seed = 1});
  tile::fill(keys.view(), tile::Gaussian{.seed = 2});
  tile::fill(bias.view(), tile::Gaussian{.seed = 3});

  tile::DeviceTensor a(queries);
  tile::DeviceTensor b(keys);
  tile::DeviceTensor device_bias(bias), scores(expected);
  const CapAndMask finish{.cap = 2};
  const tile::GemmStatus status = tile::gemm(a.view(), b.view(), scores.view(), {.alpha = scale},
                                             tile::Chain{tile::AddColumnBias{device_bias.view().data}, finish});
  if (!status) throw tessera::Error(status.error);

  tile::fill(expected.view(), [&](tile::Coord at, int64_t) {
    const float score = scale * tile::reference_product<float>(queries.view(), keys.view(), at);
    return finish(score + bias.view()(0, at.column), {at.row, at.column});
  });
  const auto comparison = tile::compare(scores.to_host().view(), expected.view(), {.absolute = 1e-5});
  std::printf("largest error: %g\n", comparison.max_error);
  return comparison ? 0 : 1;
} catch (const tessera::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

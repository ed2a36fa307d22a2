#include "profile/cublas.h"

#include <cublasLt.h>

#include <cstring>
#include <map>

#include "catalogue/element_types.h"

namespace tessera::tile::profile {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error(std::string("cuBLAS failed: ") + cublasLtGetStatusString(status));
}

template <class T, class... Parameters, class... Arguments>
std::shared_ptr<T> make(cublasStatus_t (*create)(T**, Parameters...), cublasStatus_t (*destroy)(T*),
                        Arguments... arguments) {
  T* made = nullptr;
  check(create(&made, arguments...));
  return {made, destroy};
}

std::optional<cudaDataType> cuda_type(ElementType type) {
  using enum ElementType;
  const std::map<ElementType, cudaDataType> types{
      {fp64, CUDA_R_64F},         {fp32, CUDA_R_32F},        {tf32, CUDA_R_32F}, {fp16, CUDA_R_16F},
      {bf16, CUDA_R_16BF},        {int32, CUDA_R_32I},       {int8, CUDA_R_8I},  {fp8_e4m3, CUDA_R_8F_E4M3},
      {complex_fp32, CUDA_C_32F}, {complex_fp64, CUDA_C_64F}};
  return types.contains(type) ? std::optional(types.at(type)) : std::nullopt;
}

cublasComputeType_t compute_type(const CatalogueEntry& entry) {
  if (entry.operands == ElementType::tf32) return CUBLAS_COMPUTE_32F_FAST_TF32;
  if (entry.sum == ElementType::int32) return CUBLAS_COMPUTE_32I;
  const bool wide = entry.sum == ElementType::fp64 || entry.sum == ElementType::complex_fp64;
  return wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
}

// The matrix's memory, seen as a column-major matrix.
template <class Void>
auto describe(const AnyMatrix<Void>& matrix) {
  const int axis = matrix.layout.order == Major::row ? 1 : 0;
  return make(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, *cuda_type(matrix.type), matrix.extent[axis],
              matrix.extent[1 - axis], matrix.layout.stride);
}

// Room for a number of any type.
Complex<double> scalar_of(ElementType type, double value) {
  Complex<double> room{};
  detail::with_type(type, [&]<class T>(T) {
    const T converted = convert<T>(value);
    std::memcpy(&room, &converted, sizeof converted);
  });
  return room;
}

}  // namespace

Cublas::Cublas() : handle_(make(cublasLtCreate, cublasLtDestroy)) {}

// cuBLAS is column-major, so it is asked for the transpose of D: that of B times that of A.
std::function<void()> Cublas::prepare(const CatalogueEntry& entry, const GemmCall& call) {
  if (!cuda_type(entry.operands)) return {};
  const auto product =
      make(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, compute_type(entry), *cuda_type(entry.sum));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(product.get(), attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, call.b.layout.order == Major::row ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_TRANSB, call.a.layout.order == Major::row ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (call.fast_sums) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});

  const auto a = describe(call.a), b = describe(call.b), d = describe(call.d);
  const auto preference = make(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  check(cublasLtMatmulPreferenceSetAttribute(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof workspace_bytes));
  // Like ours, its partial sums must stay in the type of the sum.
  const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  if (entry.sum != entry.result) {
    check(cublasLtMatmulPreferenceSetAttribute(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                               &reductions, sizeof reductions));
  }
  cublasLtMatmulHeuristicResult_t best{};
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle_.get(), product.get(), b.get(), a.get(), d.get(),
                                                               d.get(), preference.get(), 1, &best, &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_SUCCESS && count == 0)) return {};
  check(status);

  const auto alpha = scalar_of(entry.sum, call.options.alpha.real), beta = scalar_of(entry.sum, call.options.beta.real);
  return [=, this] {
    check(cublasLtMatmul(handle_.get(), product.get(), &alpha, call.b.data, b.get(), call.a.data, a.get(), &beta,
                         call.c.data, d.get(), call.d.data, d.get(), &best.algo, workspace_.data(), workspace_bytes,
                         nullptr));
  };
}

}  // namespace tessera::tile::profile

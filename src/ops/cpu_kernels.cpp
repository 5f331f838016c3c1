#include "ops/cpu_kernels.hpp"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/util/StringUtil.h>
#include <hearth/ops/detail/cpu_kernels.hpp>

#include <atomic>

namespace hearth::detail {
namespace {

using kernels::KernelSet;

std::vector<const KernelSet*> runnable_cpu_kernels() {
  std::vector<const KernelSet*> sets{&kernels::cpu::baseline::kKernels};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&kernels::cpu::avx2::kKernels);
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kernels::cpu::avx512::kKernels);
  }
#endif
  return sets;
}

/// At first the widest build that LibTorch uses too.
std::atomic<const KernelSet*>& selected_cpu_kernels() {
  static std::atomic<const KernelSet*> selected = [] {
    const std::string capability = at::get_cpu_capability();
    const std::vector<const KernelSet*> sets = runnable_cpu_kernels();
    size_t widest = 0;
    if (capability == "AVX2") widest = 1;
    if (capability == "AVX512") widest = 2;
    return sets[std::min(widest, sets.size() - 1)];
  }();
  return selected;
}

}  // namespace

const KernelSet& cpu_kernels() { return *selected_cpu_kernels(); }

bool cpu_has_matrix_units([[maybe_unused]] at::ScalarType dtype) {
#ifdef __x86_64__
  return dtype == at::kBFloat16 && __builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

bool cpu_blas_is_slow() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::vector<std::string> cpu_kernel_isas() {
  std::vector<std::string> names;
  for (const KernelSet* set : runnable_cpu_kernels()) names.emplace_back(set->name);
  return names;
}

std::string cpu_kernel_isa() { return cpu_kernels().name; }

void set_cpu_kernel_isa(const std::string& isa) {
  for (const KernelSet* set : runnable_cpu_kernels()) {
    if (isa == set->name) {
      selected_cpu_kernels() = set;
      return;
    }
  }
  TORCH_CHECK(false, "no CPU kernels for \"", isa, "\"; this processor runs ",
              c10::Join(", ", cpu_kernel_isas()));
}

}  // namespace hearth::detail

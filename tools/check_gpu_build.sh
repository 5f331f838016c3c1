#!/usr/bin/env bash
# Checks build/cuda or build/hip as far as a machine without a GPU can.
# Run it through ./dev build NAME --check.
set -euo pipefail
build=$1
library=$build/lib/libhearth_ops.so
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
IFS=';' read -ra targets < <(sed -n 's/^HEARTH_GPU_ARCHITECTURES:.*=//p' "$build/CMakeCache.txt" |
  sed -E 's/(^|;)([0-9]+)(-real)?/\1sm_\2/g')

fail() {
  echo "check_gpu_build: $*" >&2
  exit 1
}

# expect TARGET INSTRUCTION...: each is in the target's disassembly, if the target was built.
expect() {
  local target=$1 instruction
  shift
  [[ " ${targets[*]} " == *" $target "* ]] || return 0
  for instruction; do
    grep -qE "$instruction" "$work/$target.s" || fail "$target has no $instruction"
  done
  echo "$target: $*"
}

# Each line of `usage` is a target, a kernel and its bytes of scratch memory, where spills go.
if [[ $build == */cuda ]]; then
  for target in "${targets[@]}"; do
    cuobjdump --gpu-architecture "$target" --dump-sass "$library" >"$work/$target.s"
    cuobjdump --gpu-architecture "$target" --dump-resource-usage "$library" 2>&1 |
      awk -v t="$target" '$1 == "Function" { name = $2 } $1 ~ /^REG:/ { print t, name, substr($2, 7) }'
  done | tr -d : >"$work/usage"
  expect sm_75 'HMMA.1688.F32 ' LDSM FFMA LDG.E.128
  for target in sm_80 sm_90 sm_100 sm_120; do
    expect $target 'HMMA.16816.F32 ' HMMA.16816.F32.BF16 HMMA.1688.F32.TF32 LDSM LDGSTS LDG.E.128
  done
  [[ $(cuobjdump --list-ptx "$library") == *sm_90* ]] || fail "there is no PTX"
  atomics='(ATOM|RED)G?\.[A-Z.]*ADD\.F'
else
  PATH=$(dirname "$(sed -n 's/^CMAKE_HIP_COMPILER:.*=//p' "$build/CMakeCache.txt")"):$PATH
  [[ $(llvm-readelf --dynamic "$library") == *libamdhip64* ]] || fail "the HIP runtime is not linked"
  llvm-objcopy --dump-section .hip_fatbin="$work/bundles" "$library" "$work/copy"
  python "$(dirname "$0")/split_bundles.py" "$work/bundles" "$work"
  for target in "${targets[@]}"; do
    llvm-objdump --disassemble "$work/$target".*.co >"$work/$target.s"
    llvm-readelf --notes "$work/$target".*.co |
      awk -v t="$target" '$1 == ".name:" { name = $2 } $1 == ".private_segment_fixed_size:" { print t, name, $2 }'
  done >"$work/usage"
  expect gfx90a v_mfma_f32_16x16x16f16 v_mfma_f32_16x16x16bf16 global_load_dwordx4
  for target in gfx942 gfx950; do
    expect $target v_mfma_f32_16x16x16_f16 v_mfma_f32_16x16x16_bf16 global_load_dwordx4
  done
  expect gfx1030 v_fmac_f32 global_load_dwordx4
  for target in gfx1100 gfx1101 gfx1151 gfx1200 gfx1201; do
    expect $target v_wmma_f32_16x16x16_f16 v_wmma_f32_16x16x16_bf16 global_load_b128
  done
  atomics='_atomic_'
fi

! grep -qE "$atomics" "$work"/*.s || fail "a kernel adds floats atomically"
for listing in "$work"/*.s; do
  target=$(basename "$listing" .s)
  grep -q "^$target " "$work/usage" || fail "no kernels were found for $target"
done
! grep -vE '^\S+ \S+ [0-9]+$' "$work/usage" || fail "the scratch memory of these kernels was not read"
spill_budget=272 # The most that FlashAttention-2's kernels spill.
spills=$(awk -v budget=$spill_budget '$3 > budget' "$work/usage" | c++filt)
[[ -z $spills ]] || fail "these kernels spill more than $spill_budget bytes:"$'\n'"$spills"
echo "$(wc -l <"$work/usage") kernels, within the budget for spills and without float atomics"

# With every GPU hidden, it must start and settle on the CPU.
report=$(CUDA_VISIBLE_DEVICES='' "$build/bin/hearth" info --json)
[[ $report == *'"settings":{"device":"cpu"'* ]] || fail "no fall-back to the CPU: $report"
echo "starts without a GPU, and falls back to the CPU"

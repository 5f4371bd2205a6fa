// The functions behind `NetworkCall`. NVSHMEM's own are inline, so a kernel without headers cannot name them.

// NVRTC's 64-bit types are `long long`, which gives mangled names that NVSHMEM's archive lacks. CUDA's own
// headers come first, since the renaming would break them.
#include <cuda/atomic>
#include <cuda/std/climits>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>
#include <cuda_awbarrier_primitives.h>
typedef long archive_int64;
typedef unsigned long archive_uint64;
namespace cuda::std {
using ::archive_int64;
using ::archive_uint64;
}
#define int64_t archive_int64
#define uint64_t archive_uint64

namespace std {
using cuda::std::is_floating_point;
using cuda::std::is_integral;
using cuda::std::is_same;
using cuda::std::is_signed;
using cuda::std::is_unsigned;
}

#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>

typedef long long i64;
#define CALL extern "C" __device__ i64

static_assert(NVSHMEM_CMP_EQ == 0 && NVSHMEM_CMP_NE == 1 && NVSHMEM_CMP_GT == 2);
static_assert(NVSHMEM_CMP_LE == 3 && NVSHMEM_CMP_LT == 4 && NVSHMEM_CMP_GE == 5);

CALL network_put(i64 target, i64 source, i64 bytes, i64 rank) {
  nvshmem_putmem((void*)target, (void*)source, bytes, rank);
  return 0;
}

CALL network_get(i64 target, i64 source, i64 bytes, i64 rank) {
  nvshmem_getmem((void*)target, (void*)source, bytes, rank);
  return 0;
}

CALL network_signal(i64 address, i64 value, i64 adds, i64 rank) {
  nvshmemx_signal_op((uint64_t*)address, value, adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET, rank);
  return 0;
}

CALL network_test(i64 address, i64 bytes, i64 is_signed, i64 comparison, i64 value) {
  if (bytes == 4 && is_signed) return nvshmem_int32_test((int32_t*)address, comparison, value);
  if (bytes == 4) return nvshmem_uint32_test((uint32_t*)address, comparison, value);
  if (is_signed) return nvshmem_int64_test((int64_t*)address, comparison, value);
  return nvshmem_uint64_test((uint64_t*)address, comparison, value);
}

CALL network_fence() {
  nvshmem_fence();
  return 0;
}

CALL network_quiet() {
  nvshmem_quiet();
  return 0;
}

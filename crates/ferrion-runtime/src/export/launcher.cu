static const char *ferrion_status(cudaError_t status) { return status == cudaSuccess ? 0 : cudaGetErrorString(status); }

// Code for Hopper's own instructions runs on no other generation.
static const char *ferrion_check_device(int wanted) {
  int device = 0, major = 0, minor = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (!status) status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!status) status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (status) return ferrion_status(status);
  int capability = 10 * major + minor;
  return (wanted == 90 ? capability == 90 : capability >= wanted) ? 0 : "the kernel was exported for another GPU";
}

// Asking the runtime for the driver's function saves linking against the driver.
static const char *ferrion_encode(CUtensorMap *map, int dtype, int element_bytes, int rank, uint64_t address,
                                  cuuint64_t *sizes, cuuint64_t *strides, const cuuint32_t *box, int swizzle) {
  static const auto encode = [] {
    void *found = 0;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return (decltype(&cuTensorMapEncodeTiled))found;
  }();
  if (!encode) return "the CUDA driver is too old for tensor maps";
  // The driver takes no empty dimension, and wants a stride of whole 16 bytes even where it is never taken.
  for (int dim = 0; dim < rank; dim++) sizes[dim] += !sizes[dim];
  for (int dim = 1; dim < rank; dim++) {
    cuuint64_t bytes = strides[dim - 1] * element_bytes;
    strides[dim - 1] = sizes[dim] > 1 ? bytes : bytes ? (bytes + 15) / 16 * 16 : 16;
  }
  const cuuint32_t ones[] = {1, 1, 1, 1, 1};
  CUresult status = encode(map, (CUtensorMapDataType)dtype, rank, (void *)(address ? address : 4096), sizes, strides, box, ones,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle)swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status ? "the CUDA driver refused a tensor map" : 0;
}

// Setting an attribute also makes the device's context current, which encoding a tensor map needs.
static const char *ferrion_prepare(const void *kernel, int shared_bytes, int cluster) {
  cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (!status && cluster > 8) status = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  return ferrion_status(status);
}

static const char *ferrion_launch(const void *kernel, unsigned blocks, unsigned threads, void **arguments,
                                  size_t shared_bytes, bool starts_early, void *stream) {
  // Older drivers' graphs cannot hold a launch that starts early.
  int version = 0;
  cudaDriverGetVersion(&version);
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {blocks, threads, shared_bytes, (cudaStream_t)stream, &early, starts_early && version >= 12030};
  return ferrion_status(cudaLaunchKernelExC(&config, kernel, arguments));
}

static const char *ferrion_zero(void *address, size_t bytes, void *stream) {
  return bytes ? ferrion_status(cudaMemsetAsync(address, 0, bytes, (cudaStream_t)stream)) : 0;
}

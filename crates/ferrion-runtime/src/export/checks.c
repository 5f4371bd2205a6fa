// `layout` has the sizes, then the strides. A stride counts only where it is ever taken.
static inline int ferrion_is_laid_out(ferrion_tensor tensor, ferrion_dtype dtype, int rank, const int64_t *layout) {
  int64_t dense = 1;
  int has_strides = 1;
  if (tensor.dtype != dtype || tensor.rank != rank || (rank && !tensor.sizes)) return 0;
  for (int dim = rank - 1; dim >= 0; dim--) {
    if (tensor.sizes[dim] != layout[dim]) return 0;
    if (layout[dim] > 1 && (tensor.strides ? tensor.strides[dim] : dense) != layout[rank + dim]) has_strides = 0;
    dense *= layout[dim];
  }
  return has_strides || dense == 0;
}

static inline int ferrion_overlap(uint64_t a, uint64_t a_bytes, uint64_t b, uint64_t b_bytes) {
  return a < b + b_bytes && b < a + a_bytes;
}

static inline uint64_t ferrion_bits(double number) {
  uint64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

// Sizes are worked out in 128 bits. A product that would leave even those stays huge, which no case admits.
__extension__ typedef __int128 ferrion_int;

static inline ferrion_int ferrion_mul(ferrion_int a, ferrion_int b) {
  const ferrion_int huge = (ferrion_int)1 << 120;
  double product = (double)a * (double)b;
  return product > (double)huge ? huge : product < -(double)huge ? -huge : a * b;
}

static inline ferrion_int ferrion_min(ferrion_int a, ferrion_int b) { return a < b ? a : b; }

static inline ferrion_int ferrion_max(ferrion_int a, ferrion_int b) { return a < b ? b : a; }

static inline ferrion_int ferrion_floordiv(ferrion_int a, ferrion_int b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

static inline ferrion_int ferrion_mod(ferrion_int a, ferrion_int b) { return a - ferrion_floordiv(a, b) * b; }

static inline ferrion_int ferrion_pow(ferrion_int base, ferrion_int exponent) {
  ferrion_int power = 1;
  for (; exponent > 0; exponent /= 2, base = ferrion_mul(base, base))
    if (exponent % 2) power = ferrion_mul(power, base);
  return power;
}

static inline ferrion_int ferrion_next_power_of_2(ferrion_int number) {
  ferrion_int power = 1;
  while (power < number) power *= 2;
  return power;
}

static inline int ferrion_is(ferrion_tensor tensor, ferrion_dtype dtype, int rank) {
  return tensor.dtype == dtype && tensor.rank == rank && (!rank || tensor.sizes);
}

// `layout` has the sizes, then the strides. A stride counts only where it is ever taken.
static inline int ferrion_is_laid_out(ferrion_tensor tensor, const int64_t *layout) {
  ferrion_int dense = 1;
  int has_strides = 1;
  for (int dim = tensor.rank - 1; dim >= 0; dim--) {
    if (tensor.sizes[dim] != layout[dim]) return 0;
    if (layout[dim] > 1 && (tensor.strides ? tensor.strides[dim] : dense) != layout[tensor.rank + dim]) has_strides = 0;
    dense = ferrion_mul(dense, layout[dim]);
  }
  return has_strides || dense == 0;
}

static inline int ferrion_overlap(ferrion_int a, ferrion_int a_bytes, ferrion_int b, ferrion_int b_bytes) {
  return a_bytes && b_bytes && a < b + b_bytes && b < a + a_bytes;
}

static inline double ferrion_double(uint64_t bits) {
  double number;
  memcpy(&number, &bits, sizeof number);
  return number;
}

static inline uint64_t ferrion_bits(double number) {
  uint64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

static inline uint64_t ferrion_float_bits(float number) {
  uint32_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

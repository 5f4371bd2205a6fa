// Between float32 and the bits of the narrow floats. Narrowing rounds to even.

//: widen_bf16
INLINE vf32 widen_bf16(vi32 x) { return (vf32)((vu32)x << 16); }

//: narrow_bf16
INLINE vi32 narrow_bf16(vf32 x) {
  vu32 bits = (vu32)x;
  return select_i32(x != x, splat_i32(0x7fc0), (vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

//: widen_f16; on avx512 avx2
INLINE vf32 widen_f16(vi32 x) {
  vf32 r;
  __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(__builtin_convertvector(x, VECTOR(u16))));
  return r;
}

//: widen_f16; on neon
INLINE vf32 widen_f16(vi32 x) { vf32 r; __asm__("xtn %0.4h, %1.4s\n\tfcvtl %0.4s, %0.4h" : "=w"(r) : "w"(x)); return r; }

//: widen_f16
INLINE vf32 widen_f16(vi32 x) {
  vi32 size = x & 0x7fff, normal = (size << 13) + select_i32(size >= 0x7c00, splat_i32(224 << 23), splat_i32(112 << 23));
  vi32 subnormal = (vi32)(__builtin_convertvector(size, vf32) * 0x1p-24f);
  return (vf32)((vu32)select_i32(size < 0x400, subnormal, normal) | (vu32)(x & 0x8000) << 16);
}

//: widen_f8e5m2
INLINE vf32 widen_f8e5m2(vi32 x) { return widen_f16(x << 8); }

//: widen_f8e4m3
INLINE vf32 widen_f8e4m3(vi32 x) {
  vi32 size = x & 0x7f;
  return widen_f16(select_i32(size == 0x7f, splat_i32(0x7e00), size << 7) | (x & 0x80) << 8) * 256.0f;
}

//: narrow_float
// `overflow` is the first pattern that is not finite. Adding `grid` rounds a subnormal to the format's steps.
INLINE vi32 narrow_float(vf32 x, int bits, int mantissa, int bias, int overflow, int nan) {
  vi32 size = (vi32)fabs_f32(x), grid = splat_i32((127 + 24 - bias - mantissa) << 23);
  vi32 subnormal = (vi32)((vf32)size + (vf32)grid) - grid;
  vi32 normal = (size - ((127 - bias) << 23) + ((1 << (22 - mantissa)) - 1) + (size >> (23 - mantissa) & 1)) >> (23 - mantissa);
  vi32 finite = select_i32(size < (128 - bias) << 23, subnormal, min_i32(normal, splat_i32(overflow)));
  return select_i32(x != x, splat_i32(nan), finite) | (vi32)((vu32)x >> 31) << (bits - 1);
}

//: narrow_f16; on avx512 avx2
INLINE vi32 narrow_f16(vf32 x) {
  VECTOR(u16) halves;
  vi32 r;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  __asm__("vpmovzxwd %1, %0" : "=v"(r) : "v"(halves));
  return r;
}

//: narrow_f16; on neon
INLINE vi32 narrow_f16(vf32 x) { vi32 r; __asm__("fcvtn %0.4h, %1.4s\n\tuxtl %0.4s, %0.4h" : "=w"(r) : "w"(x)); return r; }

//: narrow_f16
INLINE vi32 narrow_f16(vf32 x) { return narrow_float(x, 16, 10, 15, 0x7c00, 0x7e00); }

//: narrow_f8e5m2
INLINE vi32 narrow_f8e5m2(vf32 x) { return narrow_float(x, 8, 2, 15, 0x7c, 0x7f); }

//: narrow_f8e4m3
INLINE vi32 narrow_f8e4m3(vf32 x) { return narrow_float(x, 8, 3, 7, 0x7f, 0x7f); }

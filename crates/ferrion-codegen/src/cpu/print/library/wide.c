// Vectors of 64-bit lanes. They are pairs of registers, so every operator is a function.

//: iota_i64
#define iota_i64 ((vi64){(hi64){$HALF_IOTA}, (hi64){$HALF_IOTA} + LANES / 2})

//: lane_$T; T = i64 u64 f64
#define lane_$T(x, i) (($T *)&(x))[i]

//: splat_$T; T = i64 u64 f64
INLINE v$T splat_$T($T x) { return (v$T){x - (h$T){0}, x - (h$T){0}}; }

//: $F_$T; F = add:+ sub:- mul:* div:/ rem:% and:& or:| xor:^ shl:<< shr:>>; T = i64 u64 f64
INLINE v$T $F_$T(v$T a, v$T b) { return (v$T){a.low $f b.low, a.high $f b.high}; }

//: $F_$T; F = eq:== ne:!= lt:< le:<= gt:> ge:>=; T = i64 u64 f64
INLINE vbool $F_$T(v$T a, v$T b) { return SHUFFLE(vi32, (vi32)(a.low $f b.low), (vi32)(a.high $f b.high), $EVEN); }

//: pick_$T; T = i64 u64 f64
INLINE h$T pick_$T(hi64 m, h$T a, h$T b) { return (h$T)((m & (hi64)a) | (~m & (hi64)b)); }

//: select_$T; T = i64 u64 f64
INLINE v$T select_$T(vbool m, v$T a, v$T b) {
  return (v$T){pick_$T((hi64)SHUFFLE(vi32, m, m, $LOW), a.low, b.low), pick_$T((hi64)SHUFFLE(vi32, m, m, $HIGH), a.high, b.high)};
}

//: $F_$T; F = min:< max:>; T = i64 u64 f64
INLINE v$T $F_$T(v$T a, v$T b) {
  return (v$T){pick_$T((a.low $f b.low) | (a.low != a.low), a.low, b.low),
               pick_$T((a.high $f b.high) | (a.high != a.high), a.high, b.high)};
}

//: UNWRAP
#define UNWRAP(...) __VA_ARGS__

//: shuffle_$T; T = i64 u64 f64
// Each half has its order in parentheses.
#define shuffle_$T(a, first, second) ({ \
  v$T x_ = a; \
  (v$T){SHUFFLE(hu64, x_.low, x_.high, UNWRAP first), SHUFFLE(hu64, x_.low, x_.high, UNWRAP second)}; })

//: $T_bits_of_$S; T = i64 u64 f64; S = i64 u64 f64
INLINE v$T $T_bits_of_$S(v$S x) { return (v$T){(h$T)x.low, (h$T)x.high}; }

//: $T_from_$S; T = i64 u64 f64; S = i64 u64 f64
INLINE v$T $T_from_$S(v$S x) { return (v$T){__builtin_convertvector(x.low, h$T), __builtin_convertvector(x.high, h$T)}; }

//: widened_$T_$S; T = i64 u64; S = i32:pmovsxdq u32:pmovzxdq; on avx512 avx2
INLINE h$T widened_$T_$S(HALF($S) x) { h$T r; __asm__("v$s %1, %0" : "=v"(r) : "v"(x)); return r; }

//: widened_f64_$S; S = i32:cvtdq2pd f32:cvtps2pd; on avx512 avx2
INLINE hf64 widened_f64_$S(HALF($S) x) { hf64 r; __asm__("v$s %1, %0" : "=v"(r) : "v"(x)); return r; }

//: widened_$T_$S; T = i64 u64 f64; S = i32 u32 f32
INLINE h$T widened_$T_$S(HALF($S) x) { return __builtin_convertvector(x, h$T); }

//: $T_from_$S; T = i64 u64 f64; S = i32 u32 f32
INLINE v$T $T_from_$S(v$S x) {
  union { v$S whole; HALF($S) half[2]; } parts = {x};
  return (v$T){widened_$T_$S(parts.half[0]), widened_$T_$S(parts.half[1])};
}

//: $T_from_$S; T = i32 u32; S = i64 u64
INLINE v$T $T_from_$S(v$S x) { return SHUFFLE(vu32, (v$T)x.low, (v$T)x.high, $EVEN); }

//: $T_from_$S; T = i32 u32 f32; S = i64 u64 f64
INLINE v$T $T_from_$S(v$S x) {
  HALF($T) low = __builtin_convertvector(x.low, HALF($T)), high = __builtin_convertvector(x.high, HALF($T));
#if defined __clang__ || __GNUC__ >= 12
  return __builtin_shufflevector(low, high, $IOTA);
#else
  return (union { HALF($T) half[2]; v$T whole; }){{low, high}}.whole;
#endif
}

//: $F_f64; F = neg:^ fabs:&~
INLINE vf64 $F_f64(vf64 x) { return (vf64){(hf64)((hu64)x.low $f(1ul << 63)), (hf64)((hu64)x.high $f(1ul << 63))}; }

//: fma_f64
INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) { return (vf64){fma_halves(a.low, b.low, c.low), fma_halves(a.high, b.high, c.high)}; }

//: $F_f64; F = floor:9 ceil:10 trunc:11 rint:8; on avx512
INLINE vf64 $F_f64(vf64 x) { __asm__("vrndscalepd $$f, %0, %0\n\tvrndscalepd $$f, %1, %1" : "+v"(x.low), "+v"(x.high)); return x; }

//: $F_f64; F = floor:9 ceil:10 trunc:11 rint:8; on avx2
INLINE vf64 $F_f64(vf64 x) { __asm__("vroundpd $$f, %0, %0\n\tvroundpd $$f, %1, %1" : "+x"(x.low), "+x"(x.high)); return x; }

//: $F_f64; F = floor:frintm ceil:frintp trunc:frintz rint:frintn sqrt:fsqrt; on neon
INLINE vf64 $F_f64(vf64 x) { __asm__("$f %0.2d, %0.2d\n\t$f %1.2d, %1.2d" : "+w"(x.low), "+w"(x.high)); return x; }

//: sqrt_f64; on avx512 avx2
INLINE vf64 sqrt_f64(vf64 x) { __asm__("vsqrtpd %0, %0\n\tvsqrtpd %1, %1" : "+v"(x.low), "+v"(x.high)); return x; }

//: rsqrt_f64
INLINE vf64 rsqrt_f64(vf64 x) { return div_f64(splat_f64(1.0), sqrt_f64(x)); }

//: half_in_memory_$T; T = i64 u64 f64
typedef h$T __attribute__((aligned(1))) half_in_memory_$T;

//: load_$T; T = i64 u64 f64
INLINE v$T load_$T(const $T *p) { return (v$T){((const half_in_memory_$T *)p)[0], ((const half_in_memory_$T *)p)[1]}; }

//: store_$T; T = i64 u64 f64
INLINE void store_$T($T *p, v$T x) { ((half_in_memory_$T *)p)[0] = x.low, ((half_in_memory_$T *)p)[1] = x.high; }

//: load_masked_$T; T = i64 u64 f64; on avx512
INLINE v$T load_masked_$T(const $T *p, vbool m) {
  const vi32 low = load_masked_i32((const i32 *)p, SHUFFLE(vi32, m, m, $LOW));
  return (v$T){(h$T)low, (h$T)load_masked_i32((const i32 *)p + LANES, SHUFFLE(vi32, m, m, $HIGH))};
}

//: store_masked_$T; T = i64 u64 f64; on avx512
INLINE void store_masked_$T($T *p, v$T x, vbool m) {
  store_masked_i32((i32 *)p, (vi32)x.low, SHUFFLE(vi32, m, m, $LOW));
  store_masked_i32((i32 *)p + LANES, (vi32)x.high, SHUFFLE(vi32, m, m, $HIGH));
}

//: of_lanes_$T; T = i64 u64 f64
#define of_lanes_$T(lane) ({ \
  v$T r_ = {0}; \
  UNROLLED for (int i_ = 0; i_ < LANES / 2; i_++) r_.low[i_] = lane(i_), r_.high[i_] = lane(i_ + LANES / 2); \
  r_; })

// Vector types, and the operations that GNU C has no operator for. Single instructions are written as
// inline assembly: GCC and Clang both take it, and neither then has to read the intrinsics' headers.

//: PRELUDE
typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long u64;
typedef float f32; typedef double f64; typedef _Bool bool;
#define VECTOR(T) T __attribute__((vector_size(LANES * sizeof(T))))
typedef VECTOR(i32) vi32; typedef VECTOR(u32) vu32; typedef VECTOR(f32) vf32;
typedef VECTOR(i64) vi64; typedef VECTOR(u64) vu64; typedef VECTOR(f64) vf64;
typedef vi32 vbool; // -1 is true
#define INLINE static inline __attribute__((always_inline))
#define OUTLINED __attribute__((noinline))
#define EACH_LANE(i) for (int i = 0; i < LANES; i++)

//: BITCAST
#define BITCAST(To, From, x) (((union { From from; To to; }){.from = (x)}).to)

//: EVERY_LANE
#define EVERY_LANE (~(vbool){0})

//: iota_$T; T = i32 i64
#define iota_$T ((v$T){$IOTA})

//: splat_bool
INLINE vbool splat_bool(bool x) { return (vbool){0} - (i32)x; }

//: splat_$T; T = i32 u32 f32 i64 u64 f64
INLINE v$T splat_$T($T x) { return x - (v$T){0}; }

//: select_$T; T = bool i32 u32 f32
INLINE v$T select_$T(vbool m, v$T a, v$T b) { return (v$T)((m & (vi32)a) | (~m & (vi32)b)); }

//: select_$T; T = i64 u64 f64
INLINE v$T select_$T(vbool mask, v$T a, v$T b) {
  vi64 m = __builtin_convertvector(mask, vi64);
  return (v$T)((m & (vi64)a) | (~m & (vi64)b));
}

//: half_$T; T = i64 u64 f64
// A vector of 64-bit lanes takes two registers.
typedef $T half_$T __attribute__((vector_size(LANES * 4)));

//: halves_$T; T = i64 u64 f64
typedef union { v$T whole; half_$T half[2]; } halves_$T;

//: compare_$T; T = i64 u64 f64
#define compare_$T(a, op, b) ({ \
  halves_$T x_ = {a}, y_ = {b}; \
  halves_i64 m_ = {.half = {(half_i64)(x_.half[0] op y_.half[0]), (half_i64)(x_.half[1] op y_.half[1])}}; \
  __builtin_convertvector(m_.whole, vbool); })

//: SHUFFLE
#if defined __clang__ || __GNUC__ >= 12
#define SHUFFLE(Order, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Order, a, b, ...) __builtin_shuffle(a, b, (Order){__VA_ARGS__})
#endif

//: shuffle_$T; T = bool i32 u32 f32 i64 u64 f64
#define shuffle_$T(a, ...) SHUFFLE(v$U, a, (v$T){0}, __VA_ARGS__)

//: opmask; on avx512
INLINE u16 opmask(vbool m) { u16 k; __asm__("vpmovd2m %1, %0" : "=k"(k) : "v"(m)); return k; }

//: any_lane; on avx512
INLINE bool any_lane(vbool m) { return opmask(m); }

//: any_lane; on avx2
INLINE bool any_lane(vbool m) { i32 bits; __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(m)); return bits; }

//: any_lane
INLINE bool any_lane(vbool m) { return m[0] | m[1] | m[2] | m[3]; }

//: scalar_$F_$T; F = min:< max:>; T = i32 u32 f32 i64 u64 f64
INLINE $T scalar_$F_$T($T a, $T b) { return a $f b || a != a ? a : b; }

//: $F_or_second; F = min max; on avx512 avx2
// The second operand if either is NaN.
INLINE vf32 $F_or_second(vf32 a, vf32 b) { vf32 r; __asm__("v$Fps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }

//: $F_or_second; F = min:< max:>
// The second operand if either is NaN.
INLINE vf32 $F_or_second(vf32 a, vf32 b) { return select_f32(a $f b, a, b); }

//: $F_f32; F = min max; on avx512
INLINE vf32 $F_f32(vf32 a, vf32 b) {
  u16 ordered;
  __asm__("vcmpordps %1, %1, %0" : "=k"(ordered) : "v"(b));
  __asm__("v$Fps %2, %0, %0%{%1%}" : "+v"(b) : "Yk"(ordered), "v"(a));
  return b;
}

//: $F_f32; F = min max; on neon
INLINE vf32 $F_f32(vf32 a, vf32 b) { vf32 r; __asm__("f$F %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); return r; }

//: $F_f32; F = min max
INLINE vf32 $F_f32(vf32 a, vf32 b) { return (vf32)((vi32)$F_or_second(b, a) | (b != b)); }

//: $F_$T; F = min:< max:>; T = i32 u32
INLINE v$T $F_$T(v$T a, v$T b) { return select_$T(a $f b, a, b); }

//: $F_$T; F = min:< max:>; T = i64 u64 f64
INLINE v$T $F_$T(v$T a, v$T b) { return select_$T(compare_$T(a, $f, b) | compare_$T(a, !=, a), a, b); }

//: fabs_$T; T = f32 f64
INLINE v$T fabs_$T(v$T x) { return (v$T)((v$U)x & ~($U)0 >> 1); }

//: $F_f32; F = floor:9 ceil:10 trunc:11 rint:8; on avx512
INLINE vf32 $F_f32(vf32 x) { vf32 r; __asm__("vrndscaleps $$f, %1, %0" : "=v"(r) : "v"(x)); return r; }

//: $F_f32; F = floor:9 ceil:10 trunc:11 rint:8; on avx2
INLINE vf32 $F_f32(vf32 x) { vf32 r; __asm__("vroundps $$f, %1, %0" : "=x"(r) : "x"(x)); return r; }

//: $F_f32; F = floor:frintm ceil:frintp trunc:frintz rint:frintn sqrt:fsqrt; on neon
INLINE vf32 $F_f32(vf32 x) { vf32 r; __asm__("$f %0.4s, %1.4s" : "=w"(r) : "w"(x)); return r; }

//: sqrt_f32; on avx512 avx2
INLINE vf32 sqrt_f32(vf32 x) { vf32 r; __asm__("vsqrtps %1, %0" : "=v"(r) : "v"(x)); return r; }

//: sqrt_f64; on avx512 avx2
INLINE vf64 sqrt_f64(vf64 x) {
  halves_f64 r = {x};
  __asm__("vsqrtpd %0, %0\n\tvsqrtpd %1, %1" : "+v"(r.half[0]), "+v"(r.half[1]));
  return r.whole;
}

//: FUSED; on avx512
#define FUSED(kind, a, b, c) __builtin_ia32_vfmadd##kind##512_mask(a, b, c, -1, 4)

//: FUSED; on avx2
#define FUSED(kind, a, b, c) __builtin_ia32_vfmadd##kind##256(a, b, c)

//: FUSED; on neon
#define FUSED(kind, a, b, c) FUSED_##kind(a, b, c)
#define FUSED_ps __builtin_aarch64_fmav4sf
#define FUSED_pd __builtin_aarch64_fmav2df

//: fma_f32; on portable
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return a * b + c; }

//: fma_packed_f64; on portable
INLINE vi32 fma_packed_f64(f64 a, vi32 b, vi32 c) { return (vi32)(a * (half_f64)b + (half_f64)c); }

//: fma_f32
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) {
#ifdef __clang__
#pragma clang fp contract(fast)
  return a * b + c;
#else
  return FUSED(ps, a, b, c);
#endif
}

//: fma_packed_f64
INLINE vi32 fma_packed_f64(f64 a, vi32 b, vi32 c) {
#ifdef __clang__
#pragma clang fp contract(fast)
  return (vi32)(a * (half_f64)b + (half_f64)c);
#else
  return (vi32)FUSED(pd, a - (half_f64){0}, (half_f64)b, (half_f64)c);
#endif
}

//: dot_pairs_bf16; on avx512
INLINE vf32 dot_pairs_bf16(vi32 a, vi32 b, vf32 c) { __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }

//: dot_pairs_bf16; on neon
INLINE vf32 dot_pairs_bf16(vi32 a, vi32 b, vf32 c) { __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b)); return c; }

//: dot_pairs_i16; on vnni
INLINE vi32 dot_pairs_i16(vi32 a, vi32 b, vi32 c) { __asm__("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }

//: dot_pairs_i16; on avx512 avx2
INLINE vi32 dot_pairs_i16(vi32 a, vi32 b, vi32 c) { vi32 r; __asm__("vpmaddwd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return c + r; }

//: dot_quads_u8; on avx512
INLINE vi32 dot_quads_u8(vi32 a, vi32 b, vi32 c) { __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }

//: dot_quads_i8; on neon
INLINE vi32 dot_quads_i8(vi32 a, vi32 b, vi32 c) { __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(a), "w"(b)); return c; }

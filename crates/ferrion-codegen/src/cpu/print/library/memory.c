// Loads and stores of vectors. None needs more than an element's alignment, and none touches a masked lane.

//: loose_$T; T = i8 u8 i16 u16 i32 u32 f32
typedef VECTOR($T) __attribute__((aligned(1))) loose_$T;

//: load_$T; T = i32 u32 f32
INLINE v$T load_$T(const $T *p) { return *(const loose_$T *)p; }

//: load_$T; T = i8:sxb u8:zxb i16:sxw u16:zxw; on avx512 avx2
INLINE vi32 load_$T(const $T *p) { vi32 r; __asm__("vpmov$td %1, %0" : "=v"(r) : "m"(*(const loose_$T *)p)); return r; }

//: load_$T; T = i8 u8 i16 u16
INLINE vi32 load_$T(const $T *p) { return __builtin_convertvector(__builtin_convertvector(*(const loose_$T *)p, VECTOR($T)), vi32); }

//: store_$T; T = i32 u32 f32
INLINE void store_$T($T *p, v$T x) { *(loose_$T *)p = x; }

//: store_$T; T = i8:b u8:b i16:w u16:w; on avx512
INLINE void store_$T($T *p, vi32 x) { __asm__("vpmovd$t %1, %0" : "=m"(*(loose_$T *)p) : "v"(x)); }

//: store_$T; T = i8 u8 i16 u16
INLINE void store_$T($T *p, vi32 x) { *(loose_$T *)p = __builtin_convertvector(__builtin_convertvector(x, VECTOR(i16)), VECTOR($T)); }

//: load_masked_$T; T = i32:ups u32:ups f32:ups; on avx512
INLINE v$T load_masked_$T(const $T *p, vbool m) {
  v$T r;
  __asm__("vmov$t %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(*(const loose_$T *)p), "Yk"(opmask(m)));
  return r;
}

//: load_masked_$T; T = i8:sxb u8:zxb i16:sxw u16:zxw; on avx512
INLINE vi32 load_masked_$T(const $T *p, vbool m) {
  vi32 r;
  __asm__("vpmov$td %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(*(const loose_$T *)p), "Yk"(opmask(m)));
  return r;
}

//: load_masked_$T; T = i32 u32 f32; on avx2
INLINE v$T load_masked_$T(const $T *p, vbool m) {
  v$T r;
  __asm__("vmaskmovps %1, %2, %0" : "=x"(r) : "m"(*(const loose_$T *)p), "x"(m));
  return r;
}

//: load_masked_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED v$R load_masked_$T(const $T *p, vbool m) {
  if (!any_lane(~m)) return load_$T(p);
  v$R r = {0};
  EACH_LANE(i) if (m[i]) lane_$R(r, i) = p[i];
  return r;
}

//: store_masked_$T; T = i8:pmovdb u8:pmovdb i16:pmovdw u16:pmovdw i32:movups u32:movups f32:movups; on avx512
INLINE void store_masked_$T($T *p, v$R x, vbool m) {
  __asm__("v$t %1, %0%{%2%}" : "+m"(*(loose_$T *)p) : "v"(x), "Yk"(opmask(m)));
}

//: store_masked_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED void store_masked_$T($T *p, v$R x, vbool m) {
  if (!any_lane(~m)) store_$T(p, x);
  else EACH_LANE(i) if (m[i]) p[i] = lane_$R(x, i);
}

//: load_backward_$T; T = i8 u8 i16 u16 i32 u32 f32
INLINE v$R load_backward_$T(const $T *p) { return shuffle_$R(load_$T(p - (LANES - 1)), $BACKWARD); }

//: store_backward_$T; T = i8 u8 i16 u16 i32 u32 f32
INLINE void store_backward_$T($T *p, v$R x) { store_$T(p - (LANES - 1), shuffle_$R(x, $BACKWARD)); }

//: load_alternate_$T; T = i8 u8 i16 u16 i32 u32 f32
// The two loads overlap by one element, so that neither goes past the last lane.
INLINE v$R load_alternate_$T(const $T *p) { return SHUFFLE(vu32, load_$T(p), load_$T(p + LANES - 1), $ALTERNATE); }

//: store_alternate_$T; T = i8 u8 i16 u16 i32 u32 f32; on avx512
INLINE void store_alternate_$T($T *p, v$R x) {
  store_masked_$T(p, SHUFFLE(vu32, x, x, $LOW), (iota_i32 & 1) == 0);
  store_masked_$T(p + LANES, SHUFFLE(vu32, x, x, $HIGH), (iota_i32 & 1) == 0);
}

//: store_alternate_$T; T = i8 u8 i16 u16 i32 u32 f32
INLINE void store_alternate_$T($T *p, v$R x) { UNROLLED EACH_LANE(i) p[2 * i] = x[i]; }

//: of_lanes_$T; T = i32 u32 f32
// The vector of a macro's values at each lane's number.
#define of_lanes_$T(lane) ((v$T){$EACH})

//: AT_STEP
#define AT_STEP(i) p[(i) * step]

//: load_even_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED v$R load_even_$T(const $T *p, i64 step) { return of_lanes_$R(AT_STEP); }

//: store_even_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED void store_even_$T($T *p, i64 step, v$R x) { EACH_LANE(i) p[i * step] = lane_$R(x, i); }

//: prefetch
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }

//: gather_$T; T = i32 u32 f32; on avx512
// Single loads are quicker than the instruction, on AMD's cores severalfold, unless each needs a branch.
static OUTLINED v$T gather_$T(const $T *p, vi32 offsets, vbool m) {
  if (!any_lane(~m)) return of_lanes_$T(AT_OFFSET);
  v$T r = {0};
  u16 k = opmask(m);
  // Without `volatile`, GCC moves it out of loops that write what it reads.
  __asm__ volatile("vgatherdps (%2,%3,4), %0%{%1%}" : "+&v"(r), "+Yk"(k) : "r"(p), "v"(offsets) : "memory");
  return r;
}

//: gather_$T; T = i32 u32 f32; on avx2
static OUTLINED v$T gather_$T(const $T *p, vi32 offsets, vbool m) {
  if (!any_lane(~m)) return of_lanes_$T(AT_OFFSET);
  v$T r = {0};
  __asm__ volatile("vgatherdps %1, (%2,%3,4), %0" : "+&x"(r), "+&x"(m) : "r"(p), "x"(offsets) : "memory");
  return r;
}

//: AT_OFFSET
#define AT_OFFSET(i) p[offsets[i]]

//: gather_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED v$R gather_$T(const $T *p, vi32 offsets, vbool m) {
  if (!any_lane(~m)) return of_lanes_$R(AT_OFFSET);
  v$R r = {0};
  EACH_LANE(i) if (m[i]) lane_$R(r, i) = p[offsets[i]];
  return r;
}

//: gather_at_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED v$R gather_at_$T(vu64 addresses, vbool m) {
  v$R r = {0};
  EACH_LANE(i) if (m[i]) lane_$R(r, i) = *(const $T *)lane_u64(addresses, i);
  return r;
}

//: scatter_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED void scatter_$T($T *p, vi32 offsets, v$R x, vbool m) { EACH_LANE(i) if (m[i]) p[offsets[i]] = lane_$R(x, i); }

//: scatter_at_$T; T = i8 u8 i16 u16 i32 u32 f32 i64 u64 f64
static OUTLINED void scatter_at_$T(vu64 addresses, v$R x, vbool m) { EACH_LANE(i) if (m[i]) *($T *)lane_u64(addresses, i) = lane_$R(x, i); }

//: UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")

//: transpose
// Each round interleaves the first half of the rows with the second.
static OUTLINED void transpose(const void *from, i64 from_pitch, void *to, i64 to_pitch, i64 rows) {
  vi32 x[LANES], y[LANES];
  UNROLLED EACH_LANE(i) x[i] = load_i32((const i32 *)from + i * from_pitch);
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      y[2 * i] = SHUFFLE(vi32, x[i], x[i + LANES / 2], $LOW);
      y[2 * i + 1] = SHUFFLE(vi32, x[i], x[i + LANES / 2], $HIGH);
    }
    UNROLLED EACH_LANE(i) x[i] = y[i];
  }
  UNROLLED EACH_LANE(i) if (i < rows) store_i32((i32 *)to + i * to_pitch, x[i]);
}

//: COMPARE_EXCHANGE
#define COMPARE_EXCHANGE(p, wanted, expected, success, failure) ({ \
  __typeof__(*(p)) found_ = (expected); \
  __atomic_compare_exchange_n(p, &found_, wanted, 0, success, failure); \
  found_; })

//: add_four_atomically; on avx512 avx2
// Whether the four lanes from `i` on fill an aligned 16 bytes, and so have been added.
INLINE bool add_four_atomically(vu64 addresses, vf32 x, vbool m, int i) {
  typedef f32 __attribute__((vector_size(16))) four;
  typedef u64 __attribute__((vector_size(16))) words;
  u64 at = lane_u64(addresses, i);
  if (i + 3 >= LANES || at % 16) return 0;
  for (int j = 1; j < 4; j++) if (!m[i + j] || lane_u64(addresses, i + j) != at + 4 * j) return 0;
  u64 low = ((volatile u64 *)at)[0], high = ((volatile u64 *)at)[1];
  for (bool done = 0; !done;) {
    words sum = (words)((four)(words){low, high} + (four){x[i], x[i + 1], x[i + 2], x[i + 3]});
    __asm__ volatile("lock cmpxchg16b %1" : "=@ccz"(done), "+m"(*(words *)at), "+a"(low), "+d"(high) : "b"(sum[0]), "c"(sum[1]));
  }
  return 1;
}

//: add_four_atomically
#define add_four_atomically(addresses, x, m, i) 0

//: add_atomically
// Neighbours that share an aligned word take one exchange.
static OUTLINED void add_atomically(vu64 addresses, vf32 x, vbool m) {
  EACH_LANE(i) {
    u64 at = lane_u64(addresses, i);
    if (!m[i]) continue;
    if (add_four_atomically(addresses, x, m, i)) {
      i += 3;
    } else if (i + 1 < LANES && m[i + 1] && at % 8 == 0 && lane_u64(addresses, i + 1) == at + 4) {
      typedef f32 __attribute__((vector_size(8))) pair;
      pair more = {x[i], x[i + 1]};
      u64 seen = __atomic_load_n((u64 *)at, __ATOMIC_RELAXED);
      while (!__atomic_compare_exchange_n((u64 *)at, &seen, (u64)((pair)seen + more), 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
      i++;
    } else {
      u32 seen = __atomic_load_n((u32 *)at, __ATOMIC_RELAXED);
      while (!__atomic_compare_exchange_n((u32 *)at, &seen, BITCAST(u32, f32, BITCAST(f32, u32, seen) + x[i]), 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    }
  }
}

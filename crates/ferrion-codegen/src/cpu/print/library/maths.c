// Elementary functions on float32 vectors. The polynomials are minimax fits on the ranges given, with each
// coefficient rounded before the next was fitted. What is not here goes lane by lane through the C library.

//: horner
INLINE vf32 horner(vf32 p, vf32 x, f32 c) { return fma_f32(p, x, splat_f32(c)); }

//: clamp_power; on avx512
// NaN passes. Here `times_power_of_two` needs no lower bound.
INLINE vf32 clamp_power(vf32 x, f32 least, f32 most) { return min_or_second(splat_f32(most), x); }

//: clamp_power
// NaN passes.
INLINE vf32 clamp_power(vf32 x, f32 least, f32 most) { return min_or_second(splat_f32(most), max_or_second(splat_f32(least), x)); }

//: with_sign_of
INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vu32)size | ((vu32)x & 0x80000000)); }

//: nearest_multiple
// The whole number nearest to x * factor, which is below 2^22.
INLINE vf32 nearest_multiple(vf32 x, f32 factor) { return horner(x, splat_f32(factor), 0x1.8p23f) - 0x1.8p23f; }

//: times_power_of_two; on avx512
// x is below 2. Lanes that come to 0 are masked, since an underflow takes Intel's cores over 100 cycles.
INLINE vf32 times_power_of_two(vf32 x, vf32 n) {
  u16 counts;
  vf32 r;
  __asm__("vcmpnltps %2, %1, %0" : "=k"(counts) : "v"(n), "v"(splat_f32(-151.0f)));
  __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(r) : "v"(x), "v"(n), "Yk"(counts));
  return r;
}

//: times_power_of_two
// In two steps, so that the result can be subnormal or infinite. Lanes that come to 0 are spared the underflow.
INLINE vf32 times_power_of_two(vf32 x, vf32 n) {
  vi32 whole = (vi32)(n + 0x1.8p23f) - 0x4b400000, half = whole >> 1;
  x = (vf32)((vi32)x & ~(n < -151.0f));
  return x * (vf32)((vu32)(half + 127) << 23) * (vf32)((vu32)(whole - half + 127) << 23);
}

//: exp_parts
// Splits x into n ln 2 + r, and gives (exp(r) - 1) / r for |r| <= 0.347.
INLINE vf32 exp_parts(vf32 x, vf32 *n, vf32 *r) {
  x = clamp_power(x, -110.0f, 90.0f);
  *n = nearest_multiple(x, 1.44269504f);
  *r = fma_f32(*n, splat_f32(2.12194440e-4f), fma_f32(*n, splat_f32(-0.693359375f), x));
  vf32 p = horner(splat_f32(0.00138706458f), *r, 0.00836625881f);
  return horner(horner(horner(horner(p, *r, 0.0416674353f), *r, 0.166665465f), *r, 0.49999997f), *r, 1.0f);
}

//: exp_f32
INLINE vf32 exp_f32(vf32 x) {
  vf32 n, r, p = exp_parts(x, &n, &r);
  return times_power_of_two(horner(p, r, 1.0f), n);
}

//: expm1_f32
INLINE vf32 expm1_f32(vf32 x) {
  vf32 n, r, p = exp_parts(x, &n, &r);
  return select_f32(n == 0.0f, p * x, times_power_of_two(horner(p, r, 1.0f), n) - 1.0f);
}

//: exp2_f32; on avx512
// r is x - floor(x), from 0 to 1, and the scaling takes the floor by itself.
INLINE vf32 exp2_f32(vf32 x) {
  vf32 r;
  __asm__("vreduceps $9, %1, %0" : "=v"(r) : "v"(x));
  vf32 p = horner(horner(splat_f32(0.00186695252f), r, 0.00901748054f), r, 0.0557995141f);
  return times_power_of_two(horner(horner(horner(p, r, 0.240164593f), r, 0.693151295f), r, 1.0f), x);
}

//: exp2_f32
INLINE vf32 exp2_f32(vf32 x) {
  x = clamp_power(x, -160.0f, 130.0f);
  vf32 n = (x + 0x1.8p23f) - 0x1.8p23f, r = x - n;
  vf32 p = horner(horner(splat_f32(0.0013269406f), r, 0.00967129413f), r, 0.0555071123f);
  return times_power_of_two(horner(horner(horner(p, r, 0.240222469f), r, 0.693147004f), r, 1.0f), n);
}

//: log_parts
// Splits x into 2^e (1 + f) with f in -0.293..0.414, and gives log(1 + f).
INLINE vf32 log_parts(vf32 x, vf32 *e) {
  vbool tiny = x < 0x1p-126f;
  vi32 bits = (vi32)select_f32(tiny, x * 0x1p23f, x), whole = (bits - 0x3f3504f3) >> 23;
  *e = __builtin_convertvector(whole - (tiny & 23), vf32);
  vf32 f = (vf32)((vu32)bits - ((vu32)whole << 23)) - 1.0f;
  vf32 p = horner(horner(splat_f32(-0.0762190744f), f, 0.129081726f), f, -0.13244839f);
  p = horner(horner(horner(p, f, 0.141812652f), f, -0.166087568f), f, 0.200019985f);
  p = horner(horner(horner(p, f, -0.250016004f), f, 0.333333254f), f, -0.499999881f);
  return fma_f32(p * f, f, f);
}

//: log_or_limit
INLINE vf32 log_or_limit(vf32 y, vf32 x) {
  vf32 limit = select_f32(x == 0.0f, splat_f32(-__builtin_inff()), (vf32)((vi32)x | (x < 0.0f)));
  return select_f32((x > 0.0f) & (x < __builtin_inff()), y, limit);
}

//: log_f32
INLINE vf32 log_f32(vf32 x) {
  vf32 e, y = log_parts(x, &e);
  return log_or_limit(fma_f32(e, splat_f32(0.693359375f), fma_f32(e, splat_f32(-2.12194440e-4f), y)), x);
}

//: log2_f32
INLINE vf32 log2_f32(vf32 x) {
  vf32 e, y = log_parts(x, &e);
  return log_or_limit(fma_f32(y, splat_f32(1.44269504f), e), x);
}

//: log1p_f32
// The second term makes up for the rounding of 1 + x.
INLINE vf32 log1p_f32(vf32 x) {
  vf32 u = x + 1.0f, y = log_f32(u);
  return select_f32(u == 1.0f, x, select_f32((u > 0.0f) & (u < 0x1p24f), y + (x - (u - 1.0f)) / u, y));
}

//: tanh_f32
INLINE vf32 tanh_f32(vf32 x) {
  vf32 a = fabs_f32(x), z = a * a;
  vf32 p = horner(horner(splat_f32(-0.00571538694f), z, 0.0206490327f), z, -0.0537429936f);
  vf32 near = fma_f32(horner(horner(p, z, 0.133314848f), z, -0.333332837f) * z, a, a);
  vf32 far = 1.0f - 2.0f / (exp_f32(a + a) + 1.0f);
  return with_sign_of(select_f32(a < 0.625f, near, far), x);
}

//: erf_f32
// From 1 to 4 the polynomial is log2(erfc(1 + t)); beyond, the result rounds to 1.
INLINE vf32 erf_f32(vf32 x) {
  vf32 a = fabs_f32(x), z = a * a, t = min_or_second(splat_f32(3.0f), a - 1.0f);
  vf32 p = horner(horner(splat_f32(7.80690316e-05f), z, -0.00079978531f), z, 0.0051871622f);
  p = horner(horner(horner(horner(p, z, -0.0268533472f), z, 0.112835787f), z, -0.37612626f), z, 0.128379166f);
  vf32 q = horner(horner(splat_f32(0.000181710726f), t, -0.00232997234f), t, 0.0138916923f);
  q = horner(horner(horner(horner(q, t, -0.0596728139f), t, -1.21640646f), t, -3.80722117f), t, -2.66841674f);
  return with_sign_of(select_f32(a < 1.0f, fma_f32(p, a, a), 1.0f - exp2_f32(q)), x);
}

//: sine_from_quadrant
// sin(x + shift pi / 2) for |x| <= 2^16. Three fused steps take whole quarter turns off x.
INLINE vf32 sine_from_quadrant(vf32 x, int shift) {
  vf32 n = nearest_multiple(x, 0.636619772f), r = fma_f32(n, splat_f32(-0x1.921fb6p0f), x);
  r = fma_f32(n, splat_f32(0x1.ee59dap-50f), fma_f32(n, splat_f32(0x1.777a5cp-25f), r));
  vu32 quadrant = (vu32)(n + 0x1.8p23f) + shift;
  vf32 z = r * r, s = horner(horner(splat_f32(-0.000195067973f), z, 0.00833210163f), z, -0.166666538f);
  vf32 c = horner(horner(horner(splat_f32(2.44298717e-05f), z, -0.00138872967f), z, 0.0416666456f), z, -0.5f);
  vf32 y = select_f32((quadrant & 1) == 0, fma_f32(s * z, r, r), horner(c, z, 1.0f));
  return (vf32)((vu32)y ^ (quadrant & 2) << 30);
}

//: far_$F; F = sin cos
static OUTLINED vf32 far_$F(vf32 x, vf32 y, vbool far) { EACH_LANE(i) if (far[i]) y[i] = __builtin_$Ff(x[i]); return y; }

//: $F_f32; F = sin:0 cos:1; on avx512 avx2 neon
INLINE vf32 $F_f32(vf32 x) {
  vf32 y = sine_from_quadrant(x, $f);
  vbool far = fabs_f32(x) > 0x1p16f;
  if (!$f) y = select_f32(x == 0.0f, x, y);
  return __builtin_expect(any_lane(far), 0) ? far_$F(x, y, far) : y;
}

//: $F_$T; T = f32:f f64:; F = floor ceil trunc rint sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc lgamma
static OUTLINED v$T $F_$T(v$T x) { EACH_LANE(i) x[i] = __builtin_$F$t(x[i]); return x; }

//: $F_$T; T = f32:f f64:; F = fmod pow atan2
static OUTLINED v$T $F_$T(v$T x, v$T y) { EACH_LANE(i) x[i] = __builtin_$F$t(x[i], y[i]); return x; }

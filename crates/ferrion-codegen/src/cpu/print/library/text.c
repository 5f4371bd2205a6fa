// Printing. Each function writes at a cursor and returns the cursor after it.

//: append_text
static u8 *append_text(u8 *at, const char *text, i64 bytes) { __builtin_memcpy(at, text, bytes); return at + bytes; }

//: append_bool
static u8 *append_bool(u8 *at, bool x) { return x ? append_text(at, "true", 4) : append_text(at, "false", 5); }

//: append_$T; T = i32:d u32:u i64:ld u64:lu
static u8 *append_$T(u8 *at, $T x) { return at + __builtin_snprintf((char *)at, 32, "%$t", x); }

//: append_$T; T = f32:9 f64:17
// The fewest digits that give the number back.
static u8 *append_$T(u8 *at, $T x) {
  extern double strtod(const char *, char **);
  char *text = (char *)at;
  int digits = 0;
  if (x != x) return append_text(at, "nan", 3);
  do __builtin_snprintf(text, 32, "%.*e", digits++, x);
  while (digits < $t && ($T)strtod(text, 0) != x);
  const char *e = __builtin_strchr(text, 'e');
  int exponent = e ? strtod(e + 1, 0) : 0, decimals = digits - 1 - exponent;
  if (!e || exponent < -4 || exponent >= 16) return at + __builtin_strlen(text);
  return at + __builtin_snprintf(text, 32, "%.*f", decimals > 0 ? decimals : 1, strtod(text, 0));
}

//: write_line
static void write_line(const u8 *at, const u8 *end) {
  extern long write(int, const void *, unsigned long);
  for (long written = 0; at < end && (written = write(1, at, end - at)) > 0;) at += written;
}

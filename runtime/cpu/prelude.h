/* What the CPU's generated kernels are written with. LANES is defined before this text. */

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define CONVERT __builtin_convertvector
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif

#if LANES == 16
#define REPEAT(x) {x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x}
#elif LANES == 8
#define REPEAT(x) {x, x, x, x, x, x, x, x}
#else
#define REPEAT(x) {x, x, x, x}
#endif

#define TYPE(name, type)                                                                           \
  typedef type name;                                                                               \
  typedef type name##v __attribute__((vector_size(sizeof(type) * LANES), aligned(sizeof(type))));  \
  INLINE name##v name##_all(name x) { return (name##v)REPEAT(x); }                                 \
  INLINE void name##_store(name *to, name##v x, int lanes) {                                       \
    typedef type half __attribute__((vector_size(sizeof x / 2), aligned(sizeof(type))));           \
    if (lanes == LANES && sizeof(type) <= 4) *(name##v *)to = x;                                   \
    else if (lanes == LANES) /* GCC would move so wide a vector through the stack */               \
      ((half *)to)[0] = ((half *)&x)[0], ((half *)to)[1] = ((half *)&x)[1];                        \
    else __builtin_memcpy(to, &x, lanes * sizeof(name));                                           \
  }
TYPE(i8, signed char) TYPE(i16, short) TYPE(i32, int) TYPE(i64, long long)
TYPE(u8, unsigned char) TYPE(u16, unsigned short) TYPE(u32, unsigned) TYPE(u64, unsigned long long)
TYPE(f16, u16) TYPE(bf16, u16) TYPE(f32, float) TYPE(f64, double)
typedef i64 idx;

#define SELECT(name, bits)                                                                         \
  typedef bits##v name##_bits;                                                                     \
  INLINE name##v name##_select(i32v condition, name##v a, name##v b) {                             \
    bits##v mask = CONVERT(condition, bits##v);                                                    \
    return (name##v)((mask & (bits##v)a) | (~mask & (bits##v)b));                                  \
  }
SELECT(i8, i8) SELECT(i16, i16) SELECT(i32, i32) SELECT(i64, i64) SELECT(f32, i32)
SELECT(u8, i8) SELECT(u16, i16) SELECT(u32, i32) SELECT(u64, i64) SELECT(f64, i64)

#ifdef __clang__
#define SHUFFLE(name, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(name, a, b, ...) __builtin_shuffle(a, b, (name##_bits){__VA_ARGS__})
#endif

INLINE idx clamp(i64 index, idx last) { return index < 0 ? 0 : index > last ? last : index; }

INLINE void prefetch(const void *address) { __builtin_prefetch(address); }

INLINE i32 any_lane(i32v condition) {
#if LANES == 8 && defined __AVX__
  return __builtin_ia32_movmskps256((f32v)condition) != 0;
#elif LANES == 16 && defined __AVX512DQ__
  return __builtin_ia32_cvtd2mask512(condition) != 0;
#else
  i32 found = 0;
  for (int lane = 0; lane < LANES; lane++) found |= condition[lane];
  return found != 0;
#endif
}

/* Halves are rounded to the nearest, and a tie to the even one. */

INLINE u16v bf16_pack(f32v x) {
  u32v bits = (u32v)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return CONVERT(u32_select(x == x, rounded, u32_all(0x7fc0)), u16v);
}

INLINE f32v bf16_unpack(u16v x) { return (f32v)(CONVERT(x, u32v) << 16); }

INLINE u16v f16_pack(f32v x) {
  i32v size = (i32v)x & 0x7fffffff;
  i32v normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  i32v subnormal = (i32v)((f32v)size + 0.5f) - 0x3f000000; /* the sum rounds at 2^-24 */
  i32v half = i32_select(size < 113 << 23, subnormal, normal);
  half = i32_select(half < 0x7c00, half, i32_select(x == x, i32_all(0x7c00), i32_all(0x7e00)));
  return CONVERT(half | ((i32v)x >> 16 & 0x8000), u16v);
}

INLINE f32v f16_unpack(u16v x) {
  i32v half = CONVERT(x, i32v), size = half & 0x7fff;
  i32v bits = (size << 13) + i32_select(size < 0x7c00, i32_all(112 << 23), i32_all(224 << 23));
  bits = i32_select(size < 0x400, (i32v)(CONVERT(size, f32v) * 0x1p-24f), bits);
  return (f32v)(bits | (half & 0x8000) << 16);
}

/* Functions of float32, within a few units in the last place. The coefficients are fitted for
   the least greatest error on each reduced range. */

INLINE f32v f32_fma(f32v a, f32v b, f32v c) {
#if __has_builtin(__builtin_elementwise_fma) && (defined __FMA__ || defined __aarch64__)
  return __builtin_elementwise_fma(a, b, c);
#elif LANES == 16 && defined __AVX512F__
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif LANES == 8 && defined __FMA__
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif LANES == 4 && defined __aarch64__
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

INLINE f32v f32_sqrt(f32v x) {
#if (LANES == 16 && defined __AVX512F__) || (LANES == 8 && defined __AVX__)
  __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

INLINE f32v f32_fabs(f32v x) { return (f32v)((i32v)x & 0x7fffffff); }

INLINE f32v with_sign_of(f32v x, f32v size) { return (f32v)((u32v)size | ((u32v)x & 1u << 31)); }

#define POLYNOMIAL(x, ...)                                                                         \
  ({                                                                                               \
    static const f32 factors[] = {__VA_ARGS__};                                                    \
    f32v sum = f32_all(factors[0]);                                                                \
    _Pragma("GCC unroll 8") for (int i = 1; i < sizeof factors / sizeof *factors; i++)             \
      sum = f32_fma(sum, x, f32_all(factors[i]));                                                  \
    sum;                                                                                           \
  })
#define LN2_HIGH 0x1.63p-1f /* so short that its product with any exponent is exact */
#define LN2_LOW -2.12194440e-4f

INLINE f32v f32_exp(f32v x) {
  i32v vanishes = x < -104.0f; /* going through the underflow would be slow on some processors */
  x = f32_select(vanishes, f32_all(0), f32_select(x > 89.0f, f32_all(89.0f), x));
  f32v shifted = f32_fma(x, f32_all(1.44269504f), f32_all(0x1.8p23f)), n = shifted - 0x1.8p23f;
  f32v r = f32_fma(n, f32_all(-LN2_LOW), f32_fma(n, f32_all(-LN2_HIGH), x));
  f32v y = POLYNOMIAL(r, 0.00139262034f, 0.00836319488f, 0.0416665545f, 0.166665769f, 0.5f, 1, 1);
  i32v power = (i32v)shifted - 0x4b400000, half = power >> 1; /* 2^n itself may be out of range */
  y = y * (f32v)((half + 127) << 23) * (f32v)((power - half + 127) << 23);
  return f32_select(vanishes, f32_all(0), y);
}

INLINE f32v f32_log(f32v x) {
  i32v is_subnormal = x < 0x1p-126f;
  i32v bits = (i32v)f32_select(is_subnormal, x * 0x1p24f, x) - 0x3f3504f3; /* less sqrt(1/2) */
  f32v n = CONVERT((bits >> 23) - (is_subnormal & 24), f32v);
  f32v m = (f32v)((bits & 0x7fffff) + 0x3f3504f3), s = (m - 1) / (m + 1), square = s * s;
  f32v y = s * POLYNOMIAL(square, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2);
  y = f32_fma(n, f32_all(LN2_HIGH), f32_fma(n, f32_all(LN2_LOW), y));
  y = f32_select(x == INFINITE, x, y);
  return f32_select(x > 0, y, f32_select(x == 0, f32_all(-INFINITE), f32_all(NOT_A_NUMBER)));
}

INLINE f32v f32_log1p(f32v x) {
  f32v sum = x + 1; /* the quotient makes up for what this rounds away */
  return f32_select((sum == 1) | (x == INFINITE), x, f32_log(sum) * (x / (sum - 1)));
}

INLINE f32v f32_tanh(f32v x) {
  f32v size = f32_fabs(x), square = x * x;
  f32v near = size * POLYNOMIAL(square, -0.00626911973f, 0.0211109591f, -0.0538739489f,
                                0.133329154f, -0.333333303f, 1);
  return with_sign_of(x, f32_select(size < 0.6f, near, 1 - 2 / (f32_exp(size + size) + 1)));
}

INLINE f32v f32_erf(f32v x) {
  f32v size = f32_fabs(x), square = x * x;
  f32v above = POLYNOMIAL(square, 2.05010042e-06f, 0.00028488104f, 0.00376554369f, 0.0527485013f,
                          0.190404758f, 1.12837911f);
  f32v below = POLYNOMIAL(square, 3.80917627e-05f, 0.00116251758f, 0.0149690714f, 0.114108406f,
                          0.50207454f, 1);
  f32v y = size * above / below;
  return with_sign_of(x, f32_select((size > 3.92f) | (y > 1), f32_all(1), y));
}

/* The product of two blocks, which multiply.c describes. It is set when the library is loaded. */
void (*multiply)(const f32 *a, idx a_row, idx a_step, const f32 *b, idx b_panel, f32 *sums,
                 idx sums_row, idx rows, idx depth, idx vectors, idx accumulates);

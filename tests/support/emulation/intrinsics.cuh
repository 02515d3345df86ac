// In place of the header of this name. The CPU would forgive a misaligned access, and has no PTX.
template <class V> V &vector_at(const void *address) {
  return *(V *)check_alignment(address, alignof(V));
}

struct f16 { _Float16 value; };
struct bf16 { unsigned short bits; };

inline float widen(float x) { return x; }
inline float widen(f16 x) { return x.value; }
inline float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }

template <class T> T narrow(float x) { return x; }
template <> inline f16 narrow(float x) { return {(_Float16)x}; }
template <> inline bf16 narrow(float x) {
  unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

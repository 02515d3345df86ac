// Scatter-add whose result does not depend on the order of its additions.
//
// Floats that are added atomically round differently from run to run. Integers do not, so each sum
// is kept in fixed point, scaled to its largest term. It lives in the slot of its first update, so
// the scratch memory is no larger than the updates, however large the table is.

// Updates are (OUTER, COUNT, INNER), and the result is (OUTER, SIZE, INNER). With SHARED, there are
// just COUNT indices; otherwise one for each update.
template <long long OUTER, long long COUNT, long long INNER, long long SIZE, bool SHARED>
struct Scatter {
  typedef long long Index;
  typedef unsigned long long Fixed;
  static constexpr Index UPDATES = OUTER * COUNT * INNER, RESULTS = OUTER * SIZE * INNER;
  static constexpr Index INDICES = SHARED ? COUNT : UPDATES, PLACES = SHARED ? SIZE : RESULTS;
  static constexpr unsigned NONE = 0xffffffff, INFINITE_BITS = 0x7f800000;

  Fixed sums[UPDATES];
  unsigned largest[UPDATES];  // the bits of each sum's greatest magnitude
  unsigned first[PLACES];     // for each place in the result, its first update along the axis

  __device__ void clear(Index i) {
    if (i < UPDATES) sums[i] = 0, largest[i] = 0;
    if (i < PLACES) first[i] = NONE;
  }

  __device__ void claim(Index i, const Index *indices) {
    Index update = SHARED ? i * INNER : i;
    if (i < INDICES) atomicMin(&first[place(update, indices)], (unsigned)(update / INNER % COUNT));
  }

  __device__ void measure(Index i, const Index *indices, float x) {
    if (x != 0) atomicMax(&largest[slot(i, indices)], __float_as_uint(fabsf(x)));
  }

  __device__ void add(Index i, const Index *indices, float x) {
    if (x == 0) return;
    Index s = slot(i, indices);
    if (largest[s] < INFINITE_BITS) atomicAdd(&sums[s], (Fixed)llrintf(ldexpf(x, shift(s))));
    else if (!(fabsf(x) <= 3.402823466e38f))  // count +inf low, -inf high, and NaN as both
      atomicAdd(&sums[s], (Fixed)!(x < 0) | (Fixed)!(x > 0) << 32);
  }

  __device__ float result(Index i) const {
    unsigned update = first[SHARED ? i / INNER % SIZE : i];
    if (update == NONE) return 0;
    Index s = (i / (SIZE * INNER) * COUNT + update) * INNER + i % INNER;
    if (largest[s] < INFINITE_BITS) return ldexpf((float)(long long)sums[s], -shift(s));
    return ((unsigned)sums[s] ? INFINITE : 0) - (sums[s] >> 32 ? INFINITE : 0);
  }

  // An index that is out of range fails the run elsewhere, and here only must not leave the arrays.
  __device__ static Index place(Index update, const Index *indices) {
    Index k = indices[SHARED ? update / INNER % COUNT : update];
    k = k < -SIZE || k >= SIZE ? 0 : k < 0 ? k + SIZE : k;
    return SHARED ? k : (update / (COUNT * INNER) * SIZE + k) * INNER + update % INNER;
  }

  __device__ Index slot(Index update, const Index *indices) const {
    return (update / (COUNT * INNER) * COUNT + first[place(update, indices)]) * INNER + update % INNER;
  }

  __device__ static constexpr int bits(Index n) { return n ? 1 + bits(n / 2) : 0; }

  // The power of two at which COUNT terms of the greatest magnitude still fit.
  __device__ int shift(Index s) const {
    constexpr int room = 62 - bits(COUNT);
    return room - ((int)(largest[s] >> 23) - 126);
  }
};

// Reducers, and the three ways to run one across threads. The order is fixed: no atomics.
namespace tf {

template <class T> constexpr bool is_floating = false;
template <> constexpr bool is_floating<f32> = true;
template <> constexpr bool is_floating<f64> = true;

template <class T> TF_INLINE T lowest() {
  if constexpr (is_floating<T>) return -infinity<T>();
  else return T(-1) < T(1) ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
}
template <class T> TF_INLINE T highest() {
  if constexpr (is_floating<T>) return infinity<T>();
  else return bit_not(lowest<T>());
}

// States have no constructors, which a __shared__ array would refuse.
template <class A, class B> struct Pair { A first; B second; };
template <class T> struct Triple { T first, second, third; };

template <class T> struct Sum {
  using State = T;
  static TF_INLINE T identity() { return T(0); }
  static TF_INLINE T combine(T a, T b) {
    if constexpr (is_floating<T>) return a + b;
    else return add(a, b);
  }
};

template <class T> struct Prod {
  using State = T;
  static TF_INLINE T identity() { return T(1); }
  static TF_INLINE T combine(T a, T b) {
    if constexpr (is_floating<T>) return a * b;
    else return mul(a, b);
  }
};

template <class T> struct Max {
  using State = T;
  static TF_INLINE T identity() { return lowest<T>(); }
  static TF_INLINE T combine(T a, T b) { return maximum(a, b); }
};

template <class T> struct Min {
  using State = T;
  static TF_INLINE T identity() { return highest<T>(); }
  static TF_INLINE T combine(T a, T b) { return minimum(a, b); }
};

template <class T> struct And {
  using State = T;
  static TF_INLINE T identity() { return bit_not(T(0)); }
  static TF_INLINE T combine(T a, T b) { return bit_and(a, b); }
};

template <class T> struct Or {
  using State = T;
  static TF_INLINE T identity() { return T(0); }
  static TF_INLINE T combine(T a, T b) { return bit_or(a, b); }
};

// {value, index}. NaN beats every number, and ties go to the lowest index.
template <class T, bool LARGEST> struct ArgExtreme {
  using State = Pair<T, i64>;
  static TF_INLINE State identity() {
    return {LARGEST ? lowest<T>() : highest<T>(), highest<i64>()};
  }
  static TF_INLINE bool beats(T a, T b) { return (LARGEST ? b < a : a < b) || (a != a && b == b); }
  static TF_INLINE State combine(State a, State b) {
    const bool take_b = b.second < a.second ? !beats(a.first, b.first) : beats(b.first, a.first);
    return {take_b ? b.first : a.first, take_b ? b.second : a.second};
  }
};
template <class T> using ArgMax = ArgExtreme<T, true>;
template <class T> using ArgMin = ArgExtreme<T, false>;

// x if `witness` is finite, else NaN.
template <class T> TF_INLINE T nan_unless_finite(T witness, T x) { return fma(witness, T(0), x); }

// {mean, sum of squared deviations, count}, merged by Chan's formula. An element is {x, 0, 1}.
template <class T> struct Variance {
  using State = Triple<T>;
  static TF_INLINE State identity() { return {T(0), T(0), T(0)}; }
  static TF_INLINE State combine(State a, State b) {
    const T count = a.third + b.third, gap = b.first - a.first;
    const T shift = gap * (b.third == T(1) ? reciprocal(count)
                                           : b.third / (count == T(0) ? T(1) : count));
    // The gap is never squared alone: beside an empty side that could overflow, then meet a zero.
    const T squares = fma(shift, gap * a.third, a.second + b.second);
    return {a.first + shift, nan_unless_finite(gap, squares), count};
  }
};

// {max, sum of exp(x - max)}. An element is {x, 1}. A NaN or +inf makes the sum NaN, as it does
// in two passes. While the max is -inf the sum stays finite, so that later elements can erase it.
template <class T> struct Softmax {
  using State = Pair<T, T>;
  static TF_INLINE State identity() { return {lowest<T>(), T(0)}; }
  static TF_INLINE State combine(State a, State b) {
    const bool rises = a.first < b.first;
    const T peak = maximum(a.first, b.first), base = peak == lowest<T>() ? T(0) : peak;
    const T scale = exp_nonpositive((rises ? a.first : b.first) - base);
    const T sum = fma(rises ? a.second : b.second, scale, rises ? b.second : a.second);
    return {peak, nan_unless_finite(base, sum)};
  }
};

template <class T> TF_INLINE T shuffle_xor(T value, int mask) {
  return dialect::shuffle_xor(value, mask);
}
template <class A, class B> TF_INLINE Pair<A, B> shuffle_xor(Pair<A, B> state, int mask) {
  return {shuffle_xor(state.first, mask), shuffle_xor(state.second, mask)};
}
template <class T> TF_INLINE Triple<T> shuffle_xor(Triple<T> state, int mask) {
  return {shuffle_xor(state.first, mask), shuffle_xor(state.second, mask),
          shuffle_xor(state.third, mask)};
}

// Combines the lanes that lie STRIDE apart in each aligned group of SPAN. Only the first STRIDE
// lanes of a group see every operand in order, so only their results are used.
template <class R, int STRIDE, int SPAN>
TF_INLINE typename R::State fold_lanes(typename R::State state) {
#pragma unroll
  for (int mask = STRIDE; mask < SPAN; mask *= 2)
    state = R::combine(state, shuffle_xor(state, mask));
  return state;
}

// One buffer for each type and size, however many sections of a kernel ask for it.
template <class T, int SLOTS> TF_INLINE T* shared_buffer() {
  __shared__ T slots[SLOTS];
  return slots;
}

// Every thread of the block must call the helpers below, and all of a group get the same bits.
// Those that use shared memory wait for its earlier readers first, so it can be reused at once.

// Over aligned groups of WIDTH lanes.
template <class R, int WIDTH> TF_INLINE typename R::State warp_reduce(typename R::State state) {
  static_assert(WIDTH <= TF_WARP && (WIDTH & (WIDTH - 1)) == 0);
  if constexpr (WIDTH == 1) return state;
  else return shuffle_xor(fold_lanes<R, 1, WIDTH>(state), threadIdx.x % WIDTH);  // the first lane's
}

// Over aligned groups of WIDTH threads. `shared` has 32 slots.
template <class R, int WIDTH>
TF_INLINE typename R::State block_reduce(typename R::State state, typename R::State* shared) {
  static_assert(WIDTH > TF_WARP && (WIDTH & (WIDTH - 1)) == 0);
  constexpr int WARPS = WIDTH / TF_WARP;
  state = fold_lanes<R, 1, TF_WARP>(state);
  __syncthreads();
  if (threadIdx.x % TF_WARP == 0) shared[threadIdx.x / TF_WARP] = state;
  __syncthreads();
  return warp_reduce<R, WARPS>(shared[threadIdx.x / WIDTH * WARPS + threadIdx.x % WARPS]);
}

// Over the ROWS threads with equal threadIdx.x % WIDTH. `shared` has a slot for each thread.
template <class R, int WIDTH, int ROWS>
TF_INLINE typename R::State discrete_reduce(typename R::State state, typename R::State* shared) {
  static_assert((WIDTH & (WIDTH - 1)) == 0 && WIDTH * ROWS % TF_WARP == 0);
  if constexpr (ROWS > 1) {
    constexpr int STRIDE = WIDTH < TF_WARP ? TF_WARP : WIDTH;
    state = fold_lanes<R, WIDTH, TF_WARP>(state);
    __syncthreads();
    shared[threadIdx.x] = state;
    __syncthreads();
    // Each thread folds the whole column: at most 32 reads, in place of a barrier per level.
    const typename R::State* column = shared + threadIdx.x % WIDTH;
    state = column[0];
#pragma unroll 8
    for (int slot = STRIDE; slot < WIDTH * ROWS; slot += STRIDE)
      state = R::combine(state, column[slot]);
  }
  return state;
}

}  // namespace tf

// An element of two neighbouring packs. `at` must be known once loops are unrolled, so that they stay in registers.
template <class T, int N> DEVICE T across(const Pack<T, N>& first, const Pack<T, N>& second, int at) {
  return at < N ? first.at[at % N] : second.at[at % N];
}

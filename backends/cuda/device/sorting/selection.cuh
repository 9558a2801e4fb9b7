#include "sorting/bitonic.cuh"
// The first few entries of each tile of a row's list, as `sort_tiles` gives them, without sorting the others.
// Each thread finds the first of its own entries. No wanted entry comes after the `kept`-th of those, and only the
// `kept` threads up to that one hold any that do not. So at most `kept * ITEMS` are left to sort, and mostly about `kept`.
constexpr int SELECTING_THREADS = 256;

// The `rank`-th least, from 1, of the values of the threads that take part. It is found bit by bit.
template <class W> DEVICE W ranked_value(W own, bool takes_part, int rank, W highest_bit) {
  W found = 0;
#pragma unroll 1
  for (W bit = highest_bit; bit; bit /= 2)
    if (__syncthreads_count(takes_part && own < (found | bit)) < rank) found |= bit;
  return found;
}

template <int ITEMS, int MOST_KEPT, class T> DEVICE void select_in_tiles(KeyList<T> list, i32* result, i64 kept, i64 width) {
  typedef Word<T> W;
  constexpr u32 THREADS = SELECTING_THREADS, TILE = THREADS * ITEMS;
  static_assert(MOST_KEPT <= THREADS, "each wanted entry needs a thread's first");
  __shared__ W chosen_words[MOST_KEPT * ITEMS];
  __shared__ u16 chosen_places[MOST_KEPT * ITEMS];
  __shared__ u32 chosen_count;
  const u32 thread = threadIdx.x, tiles = (u32)(list.listed - 1) / TILE + 1;
  const u32 row = blockIdx.x / tiles, tile = blockIdx.x % tiles, start = tile * TILE;
  const u32 count = minimum(TILE, (u32)list.listed - start);

  T keys[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    keys[item] = item * THREADS + thread < count ? list.key(row, (i64)(start + thread) + item * THREADS) : T();
  W words[ITEMS];
  SortEntry<W> first = {~(W)0, thread};
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    words[item] = item * THREADS + thread < count ? list.word_of_key(keys[item]) : ~(W)0;  // Padding ends up last.
    if (words[item] < first.word) first = {words[item], item * THREADS + thread};
  }
  if (thread == 0) chosen_count = 0;

  SortEntry<W> bound = {ranked_value(first.word, true, (int)kept, ~(~(W)0 / 2)), 0};
  const int below = __syncthreads_count(first.word < bound.word);
  bound.place = ranked_value(first.place, first.word == bound.word, (int)kept - below, TILE / 2);
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    if (precedes(bound, SortEntry<W>{words[item], item * THREADS + thread})) continue;
    const u32 slot = atomicAdd(&chosen_count, 1u);
    chosen_words[slot] = words[item], chosen_places[slot] = (u16)(item * THREADS + thread);
  }
  __syncthreads();

  // A bitonic network whose every step puts the lower entry first, so that it needs no padding.
  const u32 chosen = chosen_count;
  for (u32 size = 2; size / 2 < chosen; size *= 2) {
    for (u32 gap = size / 2; gap > 0; gap /= 2) {
      for (u32 low = thread; low < chosen; low += THREADS) {
        const u32 high = low ^ (gap == size / 2 ? size - 1 : gap);
        if (high < low || high >= chosen) continue;
        const SortEntry<W> a = {chosen_words[low], chosen_places[low]}, b = {chosen_words[high], chosen_places[high]};
        if (!precedes(b, a)) continue;
        chosen_words[low] = b.word, chosen_places[low] = (u16)b.place;
        chosen_words[high] = a.word, chosen_places[high] = (u16)a.place;
      }
      __syncthreads();
    }
  }
  if (thread < count && thread < kept)
    result[row * width + tile * kept + thread] = list.position(row, start + chosen_places[thread]);
}

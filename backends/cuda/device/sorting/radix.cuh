#include "cumulative.cuh"
#include "sorting/words.cuh"
// One pass of a radix sort. A block goes through one chunk of a row's list, a tile at a time, and has a thread for each
// value of a digit. Keys move as they are, so that equal ones, such as 0 and -0, keep their bits.
constexpr int RADIX = 256;
static_assert(RADIX == SCAN_THREADS, "a block scans its digits as one team");

template <class T, int ITEMS> struct RadixPass {
  static constexpr int TILE = RADIX * ITEMS, WARPS = RADIX / 32;
  KeyList<T> list;
  i64 byte, chunk_length;

  __device__ u32 chunks() const { return (u32)(list.listed - 1) / (u32)chunk_length + 1; }
  __device__ u32 row() const { return blockIdx.x / chunks(); }
  __device__ u32 start() const { return blockIdx.x % chunks() * (u32)chunk_length; }
  __device__ u32 end() const { return (u32)minimum(start() + chunk_length, list.listed); }
  // Of this thread's digit in the row's first chunk, in an array of the shape [rows, RADIX, chunks].
  __device__ i64 first_count() const { return ((i64)row() * RADIX + threadIdx.x) * chunks(); }
  __device__ u32 digit(T key) const {
    const Word<T> word = list.word_of_key(key);
    return __byte_perm((u32)word, (u32)((u64)word >> 32), (u32)byte) % RADIX;
  }

  // A warp takes a run of the tile, and its lanes lie side by side.
  DEVICE u32 place(int item) { return (threadIdx.x / 32 * ITEMS + item) * 32 + threadIdx.x % 32; }
  __device__ void read(T (&keys)[ITEMS], u32 row, u32 tile, u32 end) const {
    const i64 first = tile + place(0);
    const int left = (int)(end - tile - place(0));
#pragma unroll
    for (int item = 0; item < ITEMS; item++) keys[item] = item * 32 < left ? list.key(row, first + item * 32) : T();
  }

  __device__ void count(u32* counts) const {
    __shared__ u32 tally[RADIX + 1];  // The last counts the padding.
    tally[threadIdx.x] = 0;
    __syncthreads();
    for (u32 tile = start(), last = end(); tile < last; tile += TILE) {
      T keys[ITEMS];
      read(keys, row(), tile, last);
      const int left = (int)(last - tile - place(0));
#pragma unroll
      for (int item = 0; item < ITEMS; item++) atomicAdd(&tally[item * 32 < left ? digit(keys[item]) : RADIX], 1u);
    }
    __syncthreads();
    counts[first_count() + blockIdx.x % chunks()] = tally[threadIdx.x];
  }

  // The next free place for this digit, after those of lower lanes that have it too. `next` is the warp's own.
  DEVICE u32 claim(u32 digit, u32* next) {
    u32 peers = FULL_WARP;
#pragma unroll
    for (int bit = 1; bit < RADIX; bit *= 2) peers &= lanes_that_agree(digit, bit);
    const u32 lane = threadIdx.x % 32, claimed = next[digit] + __popc(peers & ((1u << lane) - 1));
    __syncwarp(FULL_WARP);
    if (!(peers & ~1u << lane)) next[digit] = claimed + 1;
    __syncwarp(FULL_WARP);
    return claimed;
  }
  DEVICE u32 lanes_that_agree(u32 digit, u32 bit) {
#ifdef __CUDACC__  // From C++, each bit takes twice the instructions.
    u32 lanes;
    asm volatile(
        "{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
        " vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0; }" : "=r"(lanes) : "r"(digit), "r"(bit));
    return lanes;
#else
    return __ballot_sync(FULL_WARP, digit & bit) ^ (digit & bit ? 0 : FULL_WARP);
#endif
  }

  // Moves each entry to its stable place by the digit. A row of the results holds its first `kept` entries.
  // `counts` may be running totals along the chunks. A tile is first put in order in shared memory, so that
  // neighbouring threads write to neighbouring places.
  template <bool KEYS, bool POSITIONS, bool ARE_TOTALS>
  __device__ void deal(const u32* counts, T* new_keys, i32* new_positions, i64 kept) const {
    __shared__ T sorted_keys[TILE];
    __shared__ i32 sorted_positions[POSITIONS ? TILE : 1];
    __shared__ u32 moves[RADIX];  // From a place in the sorted tile to one in the row, modulo 2**32.
    __shared__ u32 tallies[WARPS][RADIX];
    const u32 thread = threadIdx.x, own_row = row(), last = end(), chunk = blockIdx.x % chunks();
    u32* const own_tallies = tallies[thread / 32];
    T keys[ITEMS];
    read(keys, own_row, start(), last);
    const u32* const own_counts = counts + first_count();
    u32 in_earlier_chunks = 0, in_row = 0;
    if constexpr (ARE_TOTALS) {
      in_earlier_chunks = chunk ? own_counts[chunk - 1] : 0, in_row = own_counts[chunks() - 1];
    } else {
#pragma unroll 8
      for (u32 other = 0; other < chunks(); other++) {
        if (other == chunk) in_earlier_chunks = in_row;
        in_row += own_counts[other];
      }
    }
    u32 next_in_row = in_earlier_chunks + in_lower_digits(in_row);
    if constexpr (KEYS) new_keys += own_row * kept;
    if constexpr (POSITIONS) new_positions += own_row * kept;
    const auto write = [&](u32 from) {
      const T key = sorted_keys[from];
      const u32 to = from + moves[digit(key)];
      if constexpr (KEYS) new_keys[to] = key;
      if (POSITIONS && (KEYS || to < (u32)kept)) new_positions[to] = sorted_positions[from];
    };

    for (u32 tile = start(); tile < last; tile += TILE) {
      const int left = (int)(last - tile - place(0));
      u32 digits[ITEMS];
#pragma unroll
      for (int first = 0; first < RADIX; first += 32) own_tallies[first + thread % 32] = 0;
      __syncwarp(FULL_WARP);
#pragma unroll
      for (int item = 0; item < ITEMS; item++) {
        digits[item] = item * 32 < left ? digit(keys[item]) : RADIX - 1;  // Padding ends up last.
        atomicAdd(&own_tallies[digits[item]], 1u);
      }
      __syncthreads();

      u32 in_tile = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) in_tile += tallies[warp][thread];
      u32 next = in_lower_digits(in_tile);
      moves[thread] = next_in_row - next;
      next_in_row += in_tile;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) {
        const u32 count = tallies[warp][thread];
        tallies[warp][thread] = next;
        next += count;
      }
      i32 positions[ITEMS];
#pragma unroll
      for (int item = 0; POSITIONS && item < ITEMS; item++)
        positions[item] = item * 32 < left ? list.position(own_row, (i64)(tile + place(0)) + item * 32) : 0;
      __syncthreads();

#pragma unroll
      for (int item = 0; item < ITEMS; item++) {
        const u32 claimed = claim(digits[item], own_tallies);
        sorted_keys[claimed] = keys[item];
        if constexpr (POSITIONS) sorted_positions[claimed] = positions[item];
      }
      if (last - tile > TILE) read(keys, own_row, tile + TILE, last);  // They arrive while this tile leaves.
      __syncthreads();

      if (last - tile >= TILE) {
#pragma unroll
        for (int item = 0; item < ITEMS; item++) write(item * RADIX + thread);
      } else {
#pragma unroll 1
        for (u32 from = thread; from < last - tile; from += RADIX) write(from);
      }
    }
  }
  DEVICE u32 in_lower_digits(u32 count) {
    const u32 before = scan_team<Add, RADIX, 1>(Stretch<u32, 1>{{count}}).part[0];
    return threadIdx.x ? before : 0;
  }
};

#include "core.cuh"
#include "stripes.cuh"
// Running totals. Nothing here needs an identity, which a recurrence lacks once a factor is infinite: the first step of
// a line is joined to nothing, and padding only follows the last.
constexpr int SCAN_THREADS = 256;

// One element, or a stretch of them: a value, or the factor and the term of `y -> factor * y + term`.
template <class T, int PARTS> struct Stretch { T part[PARTS]; };
template <class Op, class T> DEVICE Stretch<T, 1> join(Stretch<T, 1> earlier, Stretch<T, 1> later) {
  return {{Op::of(earlier.part[0], later.part[0])}};
}
template <class Op, class T> DEVICE Stretch<T, 2> join(Stretch<T, 2> earlier, Stretch<T, 2> later) {
  return {{mul(earlier.part[0], later.part[0]), multiply_add(later.part[0], earlier.part[1], later.part[1])}};
}
template <class T, int PARTS> DEVICE Stretch<T, PARTS> stretch_of_lane(Stretch<T, PARTS> x, int lane) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) x.part[part] = (T)__shfl_sync(FULL_WARP, x.part[part], lane & 31);
  return x;
}

// Gives each of TEAM threads that lie WIDTH apart the total of the members before it, and the first the total of all.
// All threads of the block must call it.
template <class Op, int TEAM, int WIDTH, class Total> DEVICE Total scan_team(Total total) {
  constexpr int SPAN = TEAM * WIDTH, IN_WARP = SPAN < 32 ? SPAN : 32;
  const int thread = threadIdx.x, first = thread / SPAN * SPAN, previous = first + (thread + SPAN - WIDTH) % SPAN;
#pragma unroll
  for (int gap = WIDTH; gap < IN_WARP; gap *= 2) {
    const Total earlier = stretch_of_lane(total, thread - gap);
    if (thread % IN_WARP >= gap) total = join<Op>(earlier, total);
  }
  if constexpr (SPAN > 32) {
    __shared__ Total in_warp[SCAN_THREADS], in_team[SCAN_THREADS];
    in_warp[thread] = total;
    __syncthreads();
#pragma unroll 1
    for (int last = thread / 32 * 32 - WIDTH + thread % WIDTH; last >= first; last -= 32)
      total = join<Op>(in_warp[last], total);
    in_team[thread] = total;
    __syncthreads();
    return in_team[previous];
  } else {
    return TEAM > 1 ? stretch_of_lane(total, previous) : total;
  }
}

// An array of the shape [outer, length, columns], whose lines along the middle axis are cut into chunks.
struct Lines { i64 outer, length, columns, chunk_length; bool reverse; };

// A team goes through one chunk of one line, a tile at a time, and WIDTH teams interleave on neighbouring columns.
// Totals are of the type Wide, and those of whole chunks lie in arrays of the shape [outer, chunks, columns].
template <class Op, class Wide, int TEAM, int WIDTH, int ITEMS> struct Scan {
  static constexpr bool IN_STRIPES = WIDTH < 8;  // From 8 on, the columns fill a sector of memory by themselves.

  struct Chunk {
    i64 start, stride, count;  // Of its elements. A team without a chunk has none.
    i64 total_at, columns;
    bool is_first;
  };

  DEVICE int member() { return threadIdx.x / WIDTH % TEAM; }

  // Calls `visit(item, offset)` for this member's elements of the tile that starts `done` elements into the chunk.
  template <class Visit> DEVICE void for_items(Chunk chunk, i64 done, Visit visit) {
    constexpr int GAP = IN_STRIPES ? TEAM : 1;
    const i64 first = done + member() * (IN_STRIPES ? 1 : ITEMS);
    const int left = (int)maximum<i64>(minimum<i64>(chunk.count - first, GAP * ITEMS), 0);
    i64 offset = chunk.start + first * chunk.stride;
#pragma unroll
    for (int item = 0; item < ITEMS; item++, offset += GAP * chunk.stride)
      if (item * GAP < left) visit(item, offset);
  }

  DEVICE Chunk find_chunk(Lines lines) {
    const i64 columns = WIDTH == 1 ? 1 : lines.columns, pitch = columns < WIDTH ? WIDTH : columns;
    const i64 groups = (lines.outer * pitch + WIDTH - 1) / WIDTH, chunks = (lines.length - 1) / lines.chunk_length + 1;
    const i64 group = ((i64)blockIdx.x * SCAN_THREADS + threadIdx.x) / (TEAM * WIDTH);
    const i64 chunk = group / groups, line = group % groups * WIDTH + threadIdx.x % WIDTH;
    const i64 outer = line / pitch, column = line % pitch, done = chunk * lines.chunk_length;
    const bool exists = done < lines.length && outer < lines.outer && column < columns;
    return {(outer * lines.length + (lines.reverse ? lines.length - 1 - done : done)) * columns + column,
            lines.reverse ? -columns : columns, exists ? minimum(lines.chunk_length, lines.length - done) : 0,
            (outer * chunks + chunk) * columns + column, columns, chunk == 0};
  }

  // Reads a tile, and leaves the running totals of this member's run. If `is_carried`, the first continues `carry`.
  template <class T, class Total, int PARTS>
  DEVICE void scan_run(Total (&run)[ITEMS], T* const (&operands)[PARTS], Chunk chunk, i64 done,
                       Total carry, bool is_carried) {
    T values[PARTS][ITEMS] = {};
#pragma unroll
    for (int part = 0; part < PARTS; part++)
      for_items(chunk, done, [&](int item, i64 offset) { values[part][item] = operands[part][offset]; });
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if constexpr (IN_STRIPES) redeal<SCAN_THREADS, TEAM, WIDTH>(values[part], true);
#pragma unroll
      for (int item = 0; item < ITEMS; item++) run[item].part[part] = widen(values[part][item]);
    }
    if (is_carried && member() == 0) run[0] = join<Op>(carry, run[0]);
#pragma unroll
    for (int item = 1; item < ITEMS; item++) run[item] = join<Op>(run[item - 1], run[item]);
  }

  // Writes the total of each chunk. That of a line's last chunk includes padding, and nothing comes to depend on it.
  template <class T, int PARTS>
  DEVICE void total_chunks(T* const (&operands)[PARTS], Wide* const (&totals)[PARTS], Lines lines) {
    const Chunk chunk = find_chunk(lines);
    Stretch<Register<Wide>, PARTS> run[ITEMS], carry = {};
    for (i64 done = 0; done < lines.chunk_length; done += TEAM * ITEMS) {
      scan_run(run, operands, chunk, done, carry, done > 0);
      carry = scan_team<Op, TEAM, WIDTH>(run[ITEMS - 1]);
    }
    if (member() > 0 || chunk.count == 0) return;
#pragma unroll
    for (int part = 0; part < PARTS; part++) totals[part][chunk.total_at] = narrow<Wide>(carry.part[part]);
  }

  // Writes the running totals. `carries` has the result at the end of each chunk, unless lines are one chunk each.
  template <class T, int PARTS>
  DEVICE void scan_chunks(T* const (&operands)[PARTS], const Wide* carries, T* result, Lines lines) {
    const Chunk chunk = find_chunk(lines);
    Stretch<Register<Wide>, PARTS> run[ITEMS], before = {};
    if (carries && chunk.count > 0 && !chunk.is_first)
      before.part[PARTS - 1] = widen(carries[chunk.total_at - chunk.columns]);
    for (i64 done = 0; done < lines.chunk_length; done += TEAM * ITEMS) {
      scan_run(run, operands, chunk, done, before, done > 0 || !chunk.is_first);
      before = scan_team<Op, TEAM, WIDTH>(run[ITEMS - 1]);
      T values[ITEMS];
#pragma unroll
      for (int item = 0; item < ITEMS; item++)
        values[item] = narrow<T>((member() > 0 ? join<Op>(before, run[item]) : run[item]).part[PARTS - 1]);
      if constexpr (IN_STRIPES) redeal<SCAN_THREADS, TEAM, WIDTH>(values, false);
      for_items(chunk, done, [&](int item, i64 offset) { result[offset] = values[item]; });
    }
  }
};

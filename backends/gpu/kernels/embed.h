// A block copies one row of a table. MLX's gather would take seconds to compile.

const long from = long(ids[block]) * WIDTH, to = long(block) * WIDTH;
for (int column = thread_id; column < WIDTH; column += THREADS) {
  y[to + column] = float(table[from + column]);
}

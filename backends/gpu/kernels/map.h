// Elementwise operations, fused: a thread works out one element of VALUE, which expressions.py wrote.

const long at = long(block) * THREADS + thread_id;
if (at < long(rows) * ROW_SIZE) y[at] = y_type(VALUE);

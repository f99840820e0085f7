// Every mix of each token with the one before. A thread takes one channel of one token.

const int spans = (WIDTH + THREADS - 1) / THREADS;
const int column = block % spans * THREADS + thread_id;
const int token = block / spans, item = token / time, t = token % time;

if (column < WIDTH) {
  const long at = long(token) * WIDTH + column;
  const float now = float(x[at]);
  const float before = t == 0 ? float(previous[item * WIDTH + column]) : float(x[at - WIDTH]);
#define MIX(n, INDEX) store(y##n + at, now + (before - now) * float(mix##n[INDEX]));
  MIXES
  if (t == time - 1) last[item * WIDTH + column] = now;
}

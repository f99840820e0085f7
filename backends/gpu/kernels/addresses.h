// Where each input is in memory, which MLX does not say. CUDA only.

#define ARRAY(n) y[n] = (long)array##n;
if (thread_id == 0) { ARRAYS }

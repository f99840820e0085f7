// Writes keys and values into a pool, in place. A thread takes one vector of each.

const long at = (long(block) * THREADS + thread_id) * VECTOR;
if (at < long(count) * ITEM_SIZE) {
  const Eight<float> own_keys = load_vector(keys, at), own_values = load_vector(values, at);
  const long to = long(item) * ITEM_SIZE + at;
  store_vector((DEVICE pool_keys_type*)pool_keys, to, own_keys);
  store_vector((DEVICE pool_keys_type*)pool_values, to, own_values);
}
if (at == 0) ticket[0] = 0;

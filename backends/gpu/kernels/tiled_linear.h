// Several independent linear layers of many rows, on Hopper's warpgroup tensor cores.
//
// A block takes one job after another: 128 rows by a run of 128 outputs. Two warpgroups take turns
// at them, so that one's epilogue hides behind the other's products. The weights' lines arrive in an
// order that leaves each lane with four neighbouring outputs.

struct Operands {
  OPERAND x[2][64 * 64], weights[128 * 64];
};
struct Memory {
  Ring<Operands, 7> ring;
  Gate turns[2];
};
auto& ring = ((Memory*)tile_memory)->ring;
auto& turns = ((Memory*)tile_memory)->turns;
if (thread_id == 0) ring.open(4), open_gate(turns[0], 4), open_gate(turns[1], 4);
barrier();
wait_for_inputs();

struct Job {
  const TensorMap *x, *weights;
  y0_type* y;
  const float* bias;
  int inputs, outputs, first_row, first_output;
  Activation activation;
};
// Jobs that run at once share the larger operand, so that it is read from memory only once.
const uint group = warpgroup(warp), heights = (rows + 127) / 128;
const auto find_job = [&](uint index) {
  const int run = heights < RUNS ? index / heights : index % RUNS;
  const int first_row = (heights < RUNS ? index % heights : index / RUNS) * 128;
  Job job;
#define LAYER(n, FIRST_RUN, X, INPUTS, OUTPUTS, BIAS, ACTIVATION, MIX) \
  if (n == 0 || run >= FIRST_RUN)                                      \
    job = {&X, &weights##n, y##n, BIAS, INPUTS, OUTPUTS, first_row, (run - FIRST_RUN) * 128, ACTIVATION};
  LAYERS
#undef LAYER
  return job;
};
#define FOR_JOBS for (uint index = block, done = 0, step = 0; index < heights * RUNS; index += blocks, done++)

if (group == 2) {
  keep_registers<40>();
  if (thread_id == 256) FOR_JOBS {
    const Job job = find_job(index);
    for (int first = 0; first < job.inputs; first += 64) {
      ring.fill(step++, [&](Operands& to, Gate& gate) {
        start_copy(to.x, *job.x, first, job.first_row, 0, gate);
        start_copy(to.weights, *job.weights, first, 0, job.first_output / 16, gate);
      });
    }
  }
} else {
  take_registers<232>();
  FOR_JOBS {
    const Job job = find_job(index);
    if (done % 2 != group) {
      step += (job.inputs + 63) / 64;
      continue;
    }
    // A lane has four rows, and four of every 16 outputs.
    const auto row_of = [&](int r) { return job.first_row + r / 2 * 64 + warp % 4 * 16 + r % 2 * 8 + lane / 4; };
    const auto output_of = [&](int o) { return job.first_output + o * 16 + lane % 4 * 4; };
    Four<float> biases[8] = {};
    UNROLL for (int o = 0; o < 8; o++) {
      if (job.bias && output_of(o) < job.outputs) biases[o] = *(const Four<float>*)(job.bias + output_of(o));
    }
#ifdef residual_type
    const long ahead = long(min(job.first_row + thread_id % 128, rows - 1)) * job.outputs + job.first_output;
    prefetch(residual + ahead, min(job.outputs - job.first_output, 128) * sizeof *residual);
#endif

    float sums[2][64];
    if (done) wait_for_round(turns[group], (done - 1) / 2);
    for (int first = 0; first < job.inputs; first += 64, step++) {
      const Operands& own = ring.take(step);
      begin_products();
      UNROLL for (int half = 0; half < 2; half++) start_product(sums[half], own.x[half], own.weights, first);
      end_products<1>();
      if (first) ring.release(step - 1, lane);
    }
    if (lane == 0) arrive(turns[1 - group]);
    end_products<0>();
    hand_over(sums[0]), hand_over(sums[1]);
    ring.release(step - 1, lane);

#define FOR_SUMS(R0, R1) \
  UNROLL for (int r = R0; r < R1; r++) UNROLL for (int o = 0; o < 8; o++)
#define FOR_FOUR UNROLL for (int i = 0; i < 4; i++)
#define SUM(i) sums[r / 2][o * 8 + (i) / 2 * 4 + r % 2 * 2 + (i) % 2]
    FOR_SUMS(0, 4) FOR_FOUR SUM(i) += biases[o].at[i];
#define ACTIVATE(ACTIVATION) \
  if (job.activation == ACTIVATION) FOR_SUMS(0, 4) FOR_FOUR SUM(i) = activate_quickly(SUM(i), ACTIVATION);
    ACTIVATIONS

    UNROLL for (int half = 0; half < 4; half += 2) {
#ifdef residual_type
      FOR_SUMS(half, half + 2) {
        const long at = long(min(row_of(r), rows - 1)) * job.outputs + min(output_of(o), job.outputs - 4);
        const auto added = *(const Four<residual_type>*)(residual + at);
        FOR_FOUR SUM(i) += float(added.at[i]);
      }
#endif
      FOR_SUMS(half, half + 2) {
        if (row_of(r) < rows && output_of(o) < job.outputs) {
          store4(job.y + long(row_of(r)) * job.outputs + output_of(o), SUM(0), SUM(1), SUM(2), SUM(3));
        }
      }
    }
  }
}

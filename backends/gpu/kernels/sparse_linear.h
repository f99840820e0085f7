// A linear layer on a few rows that are mostly zeros, whose weights it never reads. CUDA only.
//
// `weights` is transposed: (INPUTS, OUTPUTS). A block makes LANES * 8 outputs. Each warp lists the
// inputs of its share that are not zero in every row; then LANES lanes take one input's weights.

#define SHARE ((INPUTS + THREADS - 1) / THREADS * WARP)
#define TEAMS (WARP / LANES)
SHARED unsigned short listed[WARPS][SHARE];
SHARED float partial[WARPS][ROWS][LANES * 8];

const int first_output = block * LANES * 8, team = lane / LANES;
const int row = thread_id / (LANES * 8), output = first_output + thread_id % (LANES * 8);
const long at = min(row, ROWS - 1) * OUTPUTS + output;
const float own_gate = GATE, own_residual = RESIDUAL;

bool used[SHARE / WARP];
UNROLL for (int i = 0; i < SHARE / WARP; i++) {
  const int input = warp * SHARE + i * WARP + lane;
  used[i] = false;
  UNROLL for (int r = 0; r < ROWS; r++) {
    used[i] |= input < INPUTS && float(x[r * INPUTS + input]) != 0.0f;
  }
}
int count = 0;
UNROLL for (int i = 0; i < SHARE / WARP; i++) {
  const uint lanes = ballot(used[i]);
  if (used[i]) listed[warp][count + count_bits(lanes & ((1u << lane) - 1))] = i * WARP + lane;
  count += count_bits(lanes);
}
barrier();

float sums[ROWS][8] = {};
for (int first = team; first < count; first += AHEAD * TEAMS) {
  Eight<weights_type> fetched[AHEAD];
  float values[AHEAD][ROWS];
  UNROLL for (int a = 0; a < AHEAD; a++) {
    if (first + a * TEAMS < count) {
      const int input = warp * SHARE + listed[warp][first + a * TEAMS];
      const auto from = weights + long(input) * OUTPUTS + first_output + lane % LANES * 8;
      fetched[a] = load_once((const Eight<weights_type>*)from);
      UNROLL for (int r = 0; r < ROWS; r++) values[a][r] = float(x[r * INPUTS + input]);
    }
  }
  UNROLL for (int a = 0; a < AHEAD; a++) {
    if (first + a * TEAMS < count) {
      UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int i = 0; i < 8; i++) sums[r][i] += values[a][r] * float(fetched[a].at[i]);
      }
    }
  }
}

UNROLL for (int r = 0; r < ROWS; r++) {
  UNROLL for (int i = 0; i < 8; i++) {
    const float sum = lanes_sum<TEAMS, LANES>(sums[r][i]);
    if (team == 0) partial[warp][r][lane * 8 + i] = sum;
  }
}
barrier();
if (row < ROWS) {
  float sum = 0.0f;
  UNROLL for (int w = 0; w < WARPS; w++) sum += partial[w][row][thread_id % (LANES * 8)];
  store(y + at, activate(sum + BIAS, ACTIVATION) * own_gate + own_residual);
}

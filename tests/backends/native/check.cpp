// The kernels with no Python, for sanitizers and emulators; see scripts/check_kernels.sh.
//
// Products are held to a plain loop in double precision. Every kernel of every build is also held
// to the portable build, which tests/backends/test_kernels.py holds to float64.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <new>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/kernels.h"

using namespace runner;
using Values = std::vector<float>;

namespace {

int failures = 0;
// A last bit can move a weight to its next level, of 127.
constexpr const char* kRounded = "attention in integers";

template <class Expected>
void expect_close(const char* build, const char* what, const Values& found,
                  const std::vector<Expected>& expected, double tolerance) {
  double largest = 1e-3, error = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    largest = std::max<double>(largest, std::abs(expected[i]));
    const double difference = std::abs(found[i] - expected[i]);
    if (!(difference <= error)) error = std::isnan(difference) ? INFINITY : difference;
  }
  if (error <= tolerance * largest) return;
  std::printf("FAILED %s %s: relative error %g\n", build, what, error / largest);
  ++failures;
}

// Runs cases on one build. Every buffer has its exact size, so that an overrun is seen.
struct Bench {
  explicit Bench(const Kernels& kernels) : kernels(kernels) {}

  const Kernels& kernels;
  Pool pool{3};
  std::mt19937 random{0};
  std::deque<Values> inputs;
  std::deque<std::pair<const char*, Values>> results;

  float* input(Size size, float low = -1, float high = 1) {
    Values& values = inputs.emplace_back(size);
    for (float& value : values) value = low + (high - low) * (random() % 129) / 128;
    return values.data();
  }
  float* result(const char* what, Size size) {
    return results.emplace_back(what, Values(size, NAN)).second.data();
  }
  std::byte* buffer(Size bytes) {
    return reinterpret_cast<std::byte*>(inputs.emplace_back(bytes / 4).data());
  }

  Matrix pack(const Dense& dense, Format format) {
    Matrix matrix{format, dense.rows, dense.columns, is_quantized(format) ? kGroup : 0, nullptr};
    matrix.data = buffer(matrix.bytes());
    if (!is_quantized(format)) {
      failures += !kernels.fits(pool, dense, format);  // inputs have 8 significant bits
      kernels.pack(pool, dense, matrix);
      return matrix;
    }
    const Size count = dense.rows * dense.columns;
    std::vector<uint32_t> words(count * bits_of(format) / 32);
    std::vector<uint16_t> scales(count / kGroup), biases(count / kGroup);
    const Affine affine{words.data(), scales.data(), biases.data()};
    kernels.quantize(pool, dense, format, affine);
    kernels.pack_quantized(pool, affine, matrix);
    return matrix;
  }

  void linear(Format format, Size batch, Size time, Size width, Size outputs) {
    const Size rows = batch * time;
    const float *x = input(rows * width), *weights = input(outputs * width);
    const Matrix matrix = pack({Format::kFloat32, outputs, width, weights}, format);
    std::vector<Linear> layers;
    for (int activation = 0; activation <= int(Activation::kTanh); ++activation) {
      layers.push_back({matrix, Activation(activation), x, input(outputs), input(rows * outputs),
                        input(rows * outputs), result("fused linear", rows * outputs)});
    }
    layers.push_back({matrix, Activation::kNone, x, {}, {}, {}, result("linear", rows * outputs)});
    kernels.linears(pool, layers.data(), layers.size(), batch, time);

    std::vector<double> expected;
    for (Size at = 0; at < rows * outputs; ++at) {
      const float* row = x + at / outputs * width;
      expected.push_back(std::inner_product(row, row + width, weights + at % outputs * width, 0.0));
    }
    // Half a level is 1 / 255 or 1 / 15 of the largest weight.
    const double tolerance = format == Format::kInt4   ? 0.15
                             : format == Format::kInt8 ? 0.015
                                                       : 1e-6;
    expect_close(kernels.name, "linear against double", results.back().second, expected, tolerance);
  }

  // Each fast path must give the bits of the plain one.
  void shortcuts(Format format, Size rows) {
    const Size width = 128, hidden = 192, size = rows * width;
    const Matrix up = pack({Format::kFloat32, hidden, width, input(hidden * width)}, format);
    Matrix down = pack({Format::kFloat32, width, hidden, input(hidden * width)}, format);
    const Norm norm{input(width), input(width), 1e-5};
    const float *x = input(size), *bias = input(hidden, -9, -3);
    Values normed(size), inner(rows * hidden), plain(size), quick(size);
    kernels.layer_norm(pool, rows, width, x, norm.weight, norm.bias, norm.eps, normed.data());
    Linear first{up, Activation::kRelu2, normed.data(), bias, {}, {}, inner.data()};
    Linear second{down, Activation::kNone, inner.data(), {}, {}, x, plain.data()};
    for (const Linear* each : {&first, &second}) kernels.linears(pool, each, 1, 1, rows);

    second.y = quick.data();
    if (is_quantized(format)) {
      first.x = x, first.norm = &norm, first.y = nullptr;
      kernels.feed_forward(pool, first, second, rows);
      expect_close(kernels.name, "feed-forward", quick, plain, 0);
      kernels.arrange_by_input(pool, down);
      second.matrix.by_input = true;
    }
    second.sparse = true;
    kernels.linears(pool, &second, 1, 1, rows);
    expect_close(kernels.name, "sparse", quick, plain, 0);
  }

  void logits(Size rows, Size size) {
    const float *x = input(rows * size, -8, 8), *suppress = input(size, 0, 0);
    std::vector<TimestampBans> bans;
    for (int32_t row = 0; row < rows; ++row) {
      bans.push_back(
          {row > 0, row % 2, row % 3 == 0, int32_t(size) - 9 * row, int32_t(size) - row});
    }
    Values ruled(rows * size);
    kernels.timestamp_rules(pool, rows, size, x, suppress, size - 40, size - 37, bans.data(),
                            ruled.data());
    std::vector<int32_t> ids(rows);
    kernels.likeliest(pool, rows, size, ruled.data(), ids.data(), result("log totals", rows));
    std::copy(ids.begin(), ids.end(), result("likeliest", rows));
  }

  void rows(Sequences in) {
    const Size size = in.rows() * in.width;
    const float* x = input(size);
    const float *weight = input(in.width), *bias = input(in.width);
    kernels.layer_norm(pool, in.rows(), in.width, x, weight, bias, 1e-5, result("norm", size));
    kernels.unfold(pool, in, x, 3, 2,
                   result("unfold", in.batch * divide_up(in.time, 2) * 3 * in.width));
    const Mix mixes[] = {{input(in.width), false, result("shift", size)},
                         {input(size), true, result("shift", size)}};
    const float* previous = input(in.batch * in.width);
    kernels.token_shift(pool, in, x, previous, mixes, 2, result("last", in.batch * in.width));
  }

  void attention(Sequences in, Size heads, Size keys, Format format) {
    const Size size = in.rows() * in.width, source = in.batch * keys * in.width;
    KeysValues packed{format, heads, keys, in.width / heads, nullptr, nullptr};
    packed.keys = buffer(in.batch * heads * packed.keys_of(0).bytes());
    packed.values = buffer(in.batch * heads * packed.values_of(0).bytes());
    const float *q = input(size, -4, 4), *k = input(source), *v = input(source);
    kernels.keys_values(pool, in.batch, k, v, packed);
    const char* what = is_quantized(format) ? kRounded : "attention";
    kernels.attention(pool, in, q, packed, nullptr, nullptr, result(what, size));
    std::vector<Span> spans;
    for (Size row = 0; row < in.batch; ++row) {
      spans.push_back({int32_t((row * 60 + 63) % keys), int32_t(keys)});
    }
    kernels.attention(pool, in, q, packed, nullptr, spans.data(), result(what, size));

    const Size past = 5, cells = in.batch * (past + in.time);
    std::vector<int32_t> slots(cells);
    std::iota(slots.rbegin(), slots.rend(), 0);
    std::vector<int32_t> start(in.batch);
    std::iota(start.rbegin(), start.rend(), past - in.batch + 1);
    const KvCache cache{heads,        past + in.time,          start.data(),
                        slots.data(), input(cells * in.width), input(cells * in.width)};
    k = input(size), v = input(size);
    kernels.cached_attention(pool, in, q, k, v, cache, result("cached attention", size));
  }

  void recurrences(Sequences in, Size heads) {
    const Size size = in.rows() * in.width, width = in.width;
    for (const auto kernel : {kernels.wkv4, kernels.wkv6, kernels.wkv7}) {
      const Size cells = in.batch * width * (kernel == kernels.wkv4 ? 3 : width / heads);
      kernel(pool, in,
             {heads, input(size), input(size, 0), input(size), input(size), input(size, 0),
              input(size), input(size), input(size, 0), true, input(width), input(width),
              input(width), input(width), input(width), input(cells, 0), result("wkv", size),
              result("wkv state", cells)});
    }
  }

  void lstm(Size time, Size size) {
    const float* weights = input(4 * size * size, -0.125, 0.125);
    const Matrix matrix = pack({Format::kFloat32, 4 * size, size, weights}, Format::kFloat32);
    const float* inputs = input(time * 4 * size);
    float *h = input(size), *c = input(size);
    kernels.lstm(matrix, time, inputs, h, c, result("lstm", time * size));
  }

  void run() {
    lstm(9, 128);
    lstm(5, 21);
    for (int format = 0; format <= int(Format::kInt4); ++format) {
      for (Size time = 1; time <= 7; ++time) linear(Format(format), 1, time, 128, 67);
      linear(Format(format), 2, 67, is_quantized(Format(format)) ? 64 : 37, 130);
      for (const Size rows : {1, 7, 20}) shortcuts(Format(format), rows);
    }
    logits(5, 1077);
    for (const Size keys : {1, 133, 1100}) attention({2, 7, 128}, 2, keys, Format::kInt8);
    linear(Format::kFloat16, 1, 64, 3, 1030);
    for (const auto& [in, heads] : {std::pair<Sequences, Size>{{1, 1, 128}, 2},
                                    {{2, 7, 24}, 3},
                                    {{3, 101, 42}, 2},
                                    {{1, 2, 256}, 1}}) {
      rows(in);
      attention(in, heads, 1, Format::kFloat32);
      attention(in, heads, 133, Format::kFloat32);
      attention(in, heads, 64, Format::kFloat32);
      recurrences(in, heads);
    }
  }
};

// A task that runs out of memory must fail its job, and leave the pool fit for the next one.
void check_throwing_tasks() {
  Pool pool(3);
  for (int job = 0; job < 200; ++job) {
    const bool throws = job % 2 == 0;
    bool caught = false;
    try {
      pool.run(30, [&](Size task) {
        if (throws && task % 7 == 6) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      caught = true;
    }
    if (caught == throws) continue;
    std::printf("FAILED pool: job %d %s\n", job, caught ? "threw" : "did not throw");
    ++failures;
  }
}

}  // namespace

int main() {
  check_throwing_tasks();
  std::deque<Bench> benches;
  for (auto build = supported_kernels(); *build; ++build) {
    benches.emplace_back(**build).run();
  }
  for (const Bench& bench : benches) {
    for (size_t i = 0; i < bench.results.size(); ++i) {
      const auto& [what, found] = bench.results[i];
      const double tolerance = what == kRounded ? 1.0 / 127 : 2e-5;
      expect_close(bench.kernels.name, what, found, benches.back().results[i].second, tolerance);
    }
    std::printf("%s: %zu results checked\n", bench.kernels.name, bench.results.size());
  }
  return failures != 0;
}

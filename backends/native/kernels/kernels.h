// The kernels' interface. Nothing in this folder knows MLX or Python, so it cross-compiles.
//
// Arrays are contiguous and, unless typed otherwise, float32; optional ones may be null. Callers
// check shapes. A row's result never depends on the other rows or on the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace runner {

// Matrices are packed in blocks of 64 outputs, so that one input updates vectors of outputs and
// each output is summed in the order of the inputs, whatever the shape of the product. A block is
// read as one stream, which is 20% faster than four interleaved streams.
constexpr Size kBlock = 64;  // outputs are padded to whole blocks
constexpr Size kGroup = 64;  // weights that share a scale, when we quantise
constexpr Size kMaxHead = 256;

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

enum class Format { kFloat32, kFloat16, kBfloat16, kInt8, kInt4 };
enum class Activation { kNone, kGelu, kRelu2, kSigmoid, kSilu, kTanh };

constexpr bool is_quantized(Format format) { return format >= Format::kInt8; }
constexpr Size bits_of(Format format) {
  constexpr Size bits[] = {32, 16, 16, 8, 4};
  return bits[static_cast<int>(format)];
}

// A dense block is [inputs][64]. A quantised one is a run of groups, each of them 64 float16
// scales, 64 float16 biases, then [words][64] of 32-bit words of quantised values.
struct Matrix {
  Format format;
  Size outputs, inputs, group;
  std::byte* data;
  bool by_input = false;  // quantised, and with each input's levels side by side: see sparse.h

  constexpr Size groups() const { return inputs / group; }
  constexpr Size group_bytes() const { return kBlock * (4 + group * bits_of(format) / 8); }
  constexpr Size block_bytes() const {
    return is_quantized(format) ? groups() * group_bytes() : kBlock * inputs * bits_of(format) / 8;
  }
  constexpr Size bytes() const { return divide_up(outputs, kBlock) * block_bytes(); }
  constexpr std::byte* block(Size index) const { return data + index * block_bytes(); }
  // One block of a dense matrix, cut down to `count` inputs from `first` on.
  constexpr Matrix slice(Size index, Size first, Size count) const {
    return {format, kBlock, count, 0, block(index) + first * kBlock * bits_of(format) / 8};
  }
};

// Unpacked, row-major values in one of the float formats.
struct Dense {
  Format format;
  Size rows, columns;
  const void* data;
};

// MLX's affine layout: (rows, words), and float16 (rows, groups).
struct Affine {
  uint32_t* words;
  uint16_t *scales, *biases;
};

struct Norm {
  const float *weight, *bias;
  float eps;
};

// y = activation(x @ matrix.T + bias) * gate + residual
struct Linear {
  Matrix matrix;
  Activation activation;
  const float *x, *bias, *gate, *residual;
  float* y;
  const Norm* norm = nullptr;  // of `x`, first; for a quantised matrix only
  bool sparse = false;         // whether to look for zeros in `x`, which changes no bit
};

struct Sequences {
  Size batch, time, width;
  constexpr Size rows() const { return batch * time; }
};

// For each item and head, the keys packed as a (time, head size) matrix and the values as a
// (head size, time) one. The format is float32, or for heads of 64 may be int8.
struct KeysValues {
  Format format;
  Size heads, time, head_size;
  std::byte *keys, *values;

  constexpr Matrix keys_of(Size head) const {
    return nth({format, time, head_size, kGroup, keys}, head);
  }
  constexpr Matrix values_of(Size head) const {
    const Size padded = is_quantized(format) ? round_up(time, kGroup) : time;
    return nth({format, head_size, padded, kGroup, values}, head);
  }
  // The items from `item` on.
  constexpr KeysValues from_item(Size item) const {
    return {
        format, heads, time, head_size, keys_of(item * heads).data, values_of(item * heads).data};
  }

 private:
  static constexpr Matrix nth(Matrix first, Size index) {
    first.data += index * first.bytes();
    return first;
  }
};

// The positions from `start` up to, but not including, `end`.
struct Span {
  int32_t start, end;
};

// Row i's token at position t is in row slots[i][t] of `keys` and `values`.
struct KvCache {
  Size heads, slots_per_row;
  const int32_t* start;  // each row's first new position
  const int32_t* slots;
  float *keys, *values;
};

struct Mix {
  const float* weight;  // (width), or a sequence if `varies`
  bool varies;
  float* y;
};

// The recurrences of backends/recurrences.py; each reads the fields that its version has.
struct Wkv {
  Size heads;
  const float *r, *w, *k, *v, *a, *gate, *v_first, *v_mix;
  bool w_varies;
  const float *bonus, *k_k, *k_a, *norm_weight, *norm_bias;  // RWKV-7's r_k is its `bonus`
  const float* state;
  float *y, *next_state;
};

// What one row of Whisper's logits may not choose; see `Bans` in backends/sampling.py.
struct TimestampBans {
  int32_t active, text, markers, earliest, latest;
};

// One instruction set's build of the kernels.
struct Kernels {
  const char* name;
  bool (*fits)(Pool&, const Dense&, Format);
  void (*pack)(Pool&, const Dense&, const Matrix&);
  void (*quantize)(Pool&, const Dense&, Format, const Affine&);
  void (*pack_quantized)(Pool&, const Affine&, const Matrix&);
  void (*arrange_by_input)(Pool&, const Matrix&);  // in place; the caller sets the flag
  void (*linears)(Pool&, const Linear*, Size count, Size batch, Size time);
  // Two quantised layers, the second with groups of 64. `up.y` and `down.x` are not used.
  void (*feed_forward)(Pool&, const Linear& up, const Linear& down, Size rows);
  void (*layer_norm)(Pool&, Size rows, Size width, const float* x, const float* weight,
                     const float* bias, float eps, float* y);
  void (*unfold)(Pool&, Sequences, const float* x, Size taps, Size stride, float* y);
  void (*token_shift)(Pool&, Sequences, const float* x, const float* previous, const Mix*,
                      Size count, float* last);
  void (*keys_values)(Pool&, Size batch, const float* keys, const float* values, const KeysValues&);
  void (*attention)(Pool&, Sequences, const float* queries, const KeysValues&, const int32_t* items,
                    const Span* spans, float* y);
  void (*cached_attention)(Pool&, Sequences, const float* queries, const float* keys,
                           const float* values, const KvCache&, float* y);
  void (*wkv4)(Pool&, Sequences, const Wkv&);
  void (*wkv6)(Pool&, Sequences, const Wkv&);
  void (*wkv7)(Pool&, Sequences, const Wkv&);
  void (*lstm)(const Matrix& weight, Size time, const float* inputs, float* h, float* c,
               float* states);
  void (*timestamp_rules)(Pool&, Size rows, Size size, const float* logits, const float* suppress,
                          Size eot, Size begin, const TimestampBans*, float* y);
  // Each row's first highest logit; and optionally the log of the sum of exp(logit - that one).
  void (*likeliest)(Pool&, Size rows, Size size, const float* logits, int32_t* ids,
                    float* log_totals);
};

// The builds that this processor can run, fastest first, then a null.
const Kernels* const* supported_kernels();

}  // namespace runner

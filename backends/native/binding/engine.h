// The kernel interface of backends/base.py, on MLX arrays.
#pragma once

#include <string>
#include <tuple>

#include "call.h"
#include "kernels/kernels.h"

namespace runner {

struct PackedMatrix {
  Matrix matrix;
  std::shared_ptr<std::byte> memory;
};

using Projection = std::tuple<PackedMatrix, MaybeArray, Activation>;
using NormArrays = std::tuple<MaybeArray, MaybeArray, float>;  // weight, bias and eps

// One build of the kernels and the threads that run it. Copies share the threads.
struct Engine {
  const Kernels* kernels;
  std::shared_ptr<Pool> pool;

  Engine(const std::string& build, int threads);

  // Float32 weights are held in 16 bits where that loses nothing.
  PackedMatrix pack(const Dense& weight) const;
  PackedMatrix pack_quantized(const Affine& weight, Matrix layout) const;
  // The same matrix, in the layout that suits sparse inputs. The one passed in is used up.
  PackedMatrix for_sparse_inputs(PackedMatrix packed) const;

  // A `norm` of the input is for quantised layers, and `sparse` for the first layer.
  Arrays linears(const Arrays& inputs, const std::vector<Projection>& projections,
                 const MaybeArray& gate, const MaybeArray& residual,
                 const std::optional<NormArrays>& norm, bool sparse) const;
  mx::array feed_forward(const mx::array& x, const NormArrays& norm, const Projection& up,
                         const Projection& down) const;
  mx::array layer_norm(const mx::array& x, const MaybeArray& weight, const MaybeArray& bias,
                       float eps) const;
  mx::array unfold(const mx::array& x, int taps, int stride) const;
  Arrays token_shift(const mx::array& x, const mx::array& previous, const Arrays& mixes) const;

  Arrays keys_values(const mx::array& keys, const mx::array& values, int heads,
                     bool quantized) const;
  Arrays new_keys_values(int items, int length, int width, int heads, bool quantized) const;
  Arrays store_keys_values(const mx::array& pool_keys, const mx::array& pool_values, int item,
                           const mx::array& keys, const mx::array& values) const;
  mx::array attention(const mx::array& queries, const mx::array& keys, const mx::array& values,
                      const MaybeArray& items, const MaybeArray& spans) const;
  Arrays new_cache(int slots, int width) const;
  Arrays cached_attention(const mx::array& queries, const mx::array& keys, const mx::array& values,
                          int heads, const mx::array& cached_keys, const mx::array& cached_values,
                          const mx::array& slots, const mx::array& start) const;

  // `sequences` is r, w, k, v, a, gate, v_first, v_mix; `weights` is bonus, k_k, k_a,
  // norm_weight, norm_bias. Those that the version lacks are left out.
  Arrays wkv(int version, const std::array<MaybeArray, 8>& sequences,
             const std::array<MaybeArray, 5>& weights, const mx::array& state) const;
};

}  // namespace runner

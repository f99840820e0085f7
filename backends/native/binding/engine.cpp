#include "engine.h"

#include <algorithm>

#include "kernels/memory.h"

namespace runner {
namespace {

Sequences sequences_of(const mx::array& x) {
  require(x.ndim() == 3 && x.shape(2) > 0, "expected an array of shape (batch, time, width)");
  return {x.shape(0), x.shape(1), x.shape(2)};
}

int head_size(Size width, int heads) {
  require(heads > 0 && width % heads == 0, "the heads must divide the width");
  require(width / heads <= kMaxHead, "the accelerate backend takes heads of at most 256");
  return width / heads;
}

// The rows of all axes but the last.
Size rows_of(const mx::array& x) {
  require(x.ndim() > 0, "expected an array with an axis");
  Size rows = 1;
  for (size_t axis = 0; axis + 1 < x.ndim(); ++axis) rows *= x.shape(axis);
  return rows;
}

mx::Shape with_last(mx::Shape shape, Size size) {
  shape.back() = size;
  return shape;
}

// The sizes of packed keys and values: two arrays with a packed matrix for each item and head.
struct KeysValuesLayout {
  int items, heads, length, head;
  bool quantized;

  // The layout that `keys` and `values` must have, if they serve sequences of this width. Quantised
  // ones know their length only to the block, and mask their own padding.
  static KeysValuesLayout of(const mx::array& keys, const mx::array& values, Size width) {
    require(keys.ndim() == 5 && values.ndim() == 5, "keys and values must come from keys_values");
    const bool quantized = keys.dtype() == mx::uint8;
    return {keys.shape(0), keys.shape(1), quantized ? keys.shape(2) * int(kBlock) : values.shape(3),
            head_size(width, keys.shape(1)), quantized};
  }

  mx::Dtype dtype() const { return quantized ? mx::uint8 : mx::float32; }
  mx::Shape keys() const {
    require(!quantized || head == kGroup, "only heads of 64 can be quantised");
    return {items, heads, int(divide_up(length, kBlock)), quantized ? 4 + head : head, kBlock};
  }
  mx::Shape values() const {
    if (quantized) return keys();
    return {items, heads, int(divide_up(head, kBlock)), length, kBlock};
  }

  KeysValues at(void* keys, void* values) const {
    return {quantized ? Format::kInt8 : Format::kFloat32,
            heads,
            length,
            head,
            static_cast<std::byte*>(keys),
            static_cast<std::byte*>(values)};
  }
};

// A norm's weights among a call's inputs.
struct NormInputs {
  Input<const float> weight, bias;
  float eps = 0;

  static NormInputs of(Call& call, const NormArrays& norm, int width) {
    const auto& [weight, bias, eps] = norm;
    return {call.add(weight, {width}), call.add(bias, {width}), eps};
  }
  Norm operator()(void* const* in) const { return {weight(in), bias(in), eps}; }
};

void require_indices(const int32_t* indices, Size count, Size limit) {
  require(std::all_of(indices, indices + count, [&](Size i) { return 0 <= i && i < limit; }),
          "an index is out of range");
}

PackedMatrix allocate(Matrix layout) {
  auto memory = allocate_weights(layout.bytes());
  layout.data = memory.get();
  return {layout, std::move(memory)};
}

}  // namespace

Engine::Engine(const std::string& build, int threads) : pool(std::make_shared<Pool>(threads)) {
  auto found = supported_kernels();
  while (*found && build != (*found)->name) ++found;
  require(*found, "this processor cannot run that build of the kernels");
  kernels = *found;
}

PackedMatrix Engine::pack(const Dense& weight) const {
  Format format = weight.format;
  for (const Format narrow : {Format::kFloat16, Format::kBfloat16}) {
    if (format == Format::kFloat32 && kernels->fits(*pool, weight, narrow)) format = narrow;
  }
  const PackedMatrix packed = allocate({format, weight.rows, weight.columns, 0, nullptr});
  kernels->pack(*pool, weight, packed.matrix);
  return packed;
}

PackedMatrix Engine::pack_quantized(const Affine& weight, Matrix layout) const {
  const PackedMatrix packed = allocate(layout);
  kernels->pack_quantized(*pool, weight, packed.matrix);
  return packed;
}

PackedMatrix Engine::for_sparse_inputs(PackedMatrix packed) const {
  if (packed.matrix.group == kGroup && !packed.matrix.by_input) {
    kernels->arrange_by_input(*pool, packed.matrix);
    packed.matrix.by_input = true;
  }
  return packed;
}

Arrays Engine::linears(const Arrays& inputs, const std::vector<Projection>& projections,
                       const MaybeArray& gate, const MaybeArray& residual,
                       const std::optional<NormArrays>& norm, bool sparse) const {
  require(!inputs.empty() && inputs.size() == projections.size(),
          "expected one input for each layer");
  struct Layer {
    PackedMatrix packed;
    Activation activation;
    Input<const float> x, bias, gate, residual;
  };
  Call call;
  std::vector<Layer> layers;
  std::vector<Output> outputs;
  const Size rows = rows_of(inputs[0]);
  const Size time = inputs[0].ndim() > 1 && rows > 0 ? inputs[0].shape(-2) : 1;
  for (const auto& [packed, bias, activation] : projections) {
    const mx::array& x = inputs[layers.size()];
    require(rows_of(x) == rows, "the inputs must have equally many rows");
    require(!norm || (is_quantized(packed.matrix.format) && x.shape() == inputs[0].shape()),
            "only quantised layers of one input take a norm");
    const mx::Shape shape = with_last(x.shape(), packed.matrix.outputs);
    layers.push_back({packed, activation, call.add(x, with_last(shape, packed.matrix.inputs)),
                      call.add(bias, {shape.back()}), call.broadcast(gate, shape),
                      call.broadcast(residual, shape)});
    outputs.push_back({shape});
  }
  const bool normed = norm.has_value();
  const auto weights = normed ? NormInputs::of(call, *norm, inputs[0].shape(-1)) : NormInputs{};
  return call.schedule(outputs, [=, *this](auto in, auto out) {
    const Norm own = weights(in);
    std::vector<Linear> bound;
    bound.reserve(layers.size());
    for (const Layer& layer : layers) {
      bound.push_back({layer.packed.matrix, layer.activation, layer.x(in), layer.bias(in),
                       layer.gate(in), layer.residual(in), floats(*out++), normed ? &own : nullptr,
                       sparse});
    }
    kernels->linears(*pool, bound.data(), bound.size(), rows / time, time);
  });
}

mx::array Engine::feed_forward(const mx::array& x, const NormArrays& norm, const Projection& up,
                               const Projection& down) const {
  const PackedMatrix first = std::get<0>(up), second = std::get<0>(down);
  const Activation inner = std::get<2>(up), outer = std::get<2>(down);
  const int width = first.matrix.inputs, hidden = first.matrix.outputs;
  require(is_quantized(first.matrix.format) && is_quantized(second.matrix.format) &&
              second.matrix.group == kGroup,
          "expected quantised layers, the second with groups of 64");
  require(second.matrix.inputs == hidden && second.matrix.outputs == width,
          "the layers do not fit each other");
  const Size rows = rows_of(x);
  Call call;
  const auto input = call.add(x, with_last(x.shape(), width));
  const auto weights = NormInputs::of(call, norm, width);
  const auto up_bias = call.add(std::get<1>(up), {hidden});
  const auto down_bias = call.add(std::get<1>(down), {width});
  return call.schedule({{x.shape()}}, [=, *this](auto in, auto out) {
    const Norm own = weights(in);
    kernels->feed_forward(*pool, {first.matrix, inner, input(in), up_bias(in), {}, {}, {}, &own},
                          {second.matrix, outer, {}, down_bias(in), {}, input(in), floats(out[0])},
                          rows);
  })[0];
}

mx::array Engine::layer_norm(const mx::array& x, const MaybeArray& weight, const MaybeArray& bias,
                             float eps) const {
  Call call;
  const Size rows = rows_of(x);
  const int width = x.shape(-1);
  const auto input = call.add(x, x.shape());
  const auto scale = call.add(weight, {width}), shift = call.add(bias, {width});
  return call.schedule({{x.shape()}}, [=, *this](auto in, auto out) {
    kernels->layer_norm(*pool, rows, width, input(in), scale(in), shift(in), eps, floats(out[0]));
  })[0];
}

mx::array Engine::unfold(const mx::array& x, int taps, int stride) const {
  const Sequences size = sequences_of(x);
  require(taps > 0 && stride > 0 && taps * size.width <= INT32_MAX, "bad taps or stride");
  Call call;
  const auto input = call.add(x, x.shape());
  const mx::Shape shape = {x.shape(0), int(divide_up(size.time, stride)), taps * x.shape(2)};
  return call.schedule({{shape}}, [=, *this](auto in, auto out) {
    kernels->unfold(*pool, size, input(in), taps, stride, floats(out[0]));
  })[0];
}

Arrays Engine::token_shift(const mx::array& x, const mx::array& previous,
                           const Arrays& mixes) const {
  const Sequences size = sequences_of(x);
  const mx::Shape token = {x.shape(0), x.shape(2)};
  Call call;
  const auto now = call.add(x, x.shape()), before = call.add(previous, token);
  std::vector<std::pair<Input<const float>, bool>> weights;
  for (const mx::array& mix : mixes) {
    const bool varies = mix.ndim() > 1;
    weights.emplace_back(call.add(mix, varies ? x.shape() : mx::Shape{x.shape(2)}), varies);
  }
  std::vector<Output> outputs(mixes.size(), {x.shape()});
  outputs.push_back({token});
  return call.schedule(outputs, [=, *this](auto in, auto out) {
    std::vector<Mix> bound;
    bound.reserve(weights.size());
    for (const auto& [weight, varies] : weights)
      bound.push_back({weight(in), varies, floats(*out++)});
    kernels->token_shift(*pool, size, now(in), before(in), bound.data(), bound.size(),
                         floats(*out));
  });
}

Arrays Engine::keys_values(const mx::array& keys, const mx::array& values, int heads,
                           bool quantized) const {
  const Sequences size = sequences_of(keys);
  const KeysValuesLayout to{keys.shape(0), heads, keys.shape(1), head_size(size.width, heads),
                            quantized};
  Call call;
  const auto k = call.add(keys, keys.shape()), v = call.add(values, keys.shape());
  const std::vector<Output> outputs = {{to.keys(), to.dtype()}, {to.values(), to.dtype()}};
  return call.schedule(outputs, [=, *this](auto in, auto out) {
    kernels->keys_values(*pool, size.batch, k(in), v(in), to.at(out[0], out[1]));
  });
}

// Left uninitialised, so that items that are never stored take no memory.
Arrays Engine::new_keys_values(int items, int length, int width, int heads, bool quantized) const {
  require(items >= 0 && length >= 0 && width >= 0, "a pool's size cannot be negative");
  const KeysValuesLayout to{items, heads, length, head_size(width, heads), quantized};
  return Call().schedule({{to.keys(), to.dtype()}, {to.values(), to.dtype()}}, [=](auto, auto out) {
    const KeysValues all = to.at(out[0], out[1]), end = all.from_item(items);
    prefer_huge_pages(all.keys, end.keys - all.keys);
    prefer_huge_pages(all.values, end.values - all.values);
  });
}

Arrays Engine::store_keys_values(const mx::array& pool_keys, const mx::array& pool_values, int item,
                                 const mx::array& keys, const mx::array& values) const {
  const Sequences size = sequences_of(keys);
  auto to = KeysValuesLayout::of(pool_keys, pool_values, size.width);
  if (to.quantized) to.length = keys.shape(1);
  require(item >= 0 && item + size.batch <= to.items, "the items do not fit in the pool");
  const mx::Shape shape = {keys.shape(0), to.length, keys.shape(2)};
  Call call;
  const auto k = call.add(keys, shape), v = call.add(values, shape);
  const std::vector<Output> outputs = {
      {to.keys(), to.dtype(), call.add(pool_keys, to.keys(), to.dtype()).index},
      {to.values(), to.dtype(), call.add(pool_values, to.values(), to.dtype()).index}};
  return call.schedule(outputs, [=, *this](auto in, auto out) {
    kernels->keys_values(*pool, size.batch, k(in), v(in), to.at(out[0], out[1]).from_item(item));
  });
}

mx::array Engine::attention(const mx::array& queries, const mx::array& keys,
                            const mx::array& values, const MaybeArray& items,
                            const MaybeArray& spans) const {
  const Sequences size = sequences_of(queries);
  const auto source = KeysValuesLayout::of(keys, values, size.width);
  require(items || source.items == size.batch, "expected an item for each row");
  require(source.length > 0 || queries.size() == 0, "there is nothing to attend to");
  Call call;
  const auto q = call.add(queries, queries.shape());
  const auto k = call.add<std::byte>(keys, source.keys(), source.dtype());
  const auto v = call.add<std::byte>(values, source.values(), source.dtype());
  const auto chosen = call.add<const int32_t>(items, {queries.shape(0)}, mx::int32);
  const auto limits = call.add<const Span>(spans, {queries.shape(0), 2}, mx::int32);
  return call.schedule({{queries.shape()}}, [=, *this](auto in, auto out) {
    if (chosen(in)) require_indices(chosen(in), size.batch, source.items);
    for (Size row = 0; limits(in) && row < size.batch; ++row) {
      const auto [start, end] = limits(in)[row];
      require(0 <= start && start < end && end <= source.length, "a span is empty or out of range");
    }
    kernels->attention(*pool, size, q(in), source.at(k(in), v(in)), chosen(in), limits(in),
                       floats(out[0]));
  })[0];
}

// Left uninitialised, so that slots that are never used take no memory.
Arrays Engine::new_cache(int slots, int width) const {
  require(slots >= 0 && width >= 0, "a cache's size cannot be negative");
  return Call().schedule({{{slots, width}}, {{slots, width}}}, [](auto, auto) {});
}

Arrays Engine::cached_attention(const mx::array& queries, const mx::array& keys,
                                const mx::array& values, int heads, const mx::array& cached_keys,
                                const mx::array& cached_values, const mx::array& slots,
                                const mx::array& start) const {
  const Sequences size = sequences_of(queries);
  head_size(size.width, heads);
  require(cached_keys.ndim() == 2 && slots.ndim() == 2, "the cache and the slots have two axes");
  const mx::Shape cache_shape = {cached_keys.shape(0), queries.shape(2)};
  const int per_row = slots.shape(1);
  Call call;
  const auto q = call.add(queries, queries.shape()), k = call.add(keys, queries.shape());
  const auto v = call.add(values, queries.shape());
  const int old_keys = call.add(cached_keys, cache_shape).index;
  const int old_values = call.add(cached_values, cache_shape).index;
  const auto table = call.add<const int32_t>(slots, {queries.shape(0), per_row}, mx::int32);
  const auto first = call.add<const int32_t>(start, {queries.shape(0)}, mx::int32);
  const std::vector<Output> outputs = {{queries.shape()},
                                       {cache_shape, mx::float32, old_keys},
                                       {cache_shape, mx::float32, old_values}};
  return call.schedule(outputs, [=, *this](auto in, auto out) {
    if (size.rows() == 0) return;
    require_indices(first(in), size.batch, per_row - size.time + 1);
    for (Size row = 0; row < size.batch; ++row) {
      require_indices(table(in) + row * per_row, first(in)[row] + size.time, cache_shape[0]);
    }
    const KvCache cache{heads, per_row, first(in), table(in), floats(out[1]), floats(out[2])};
    kernels->cached_attention(*pool, size, q(in), k(in), v(in), cache, floats(out[0]));
  });
}

Arrays Engine::wkv(int version, const std::array<MaybeArray, 8>& sequences,
                   const std::array<MaybeArray, 5>& weights, const mx::array& state) const {
  const auto& [r, w, k, v, a, gate, v_first, v_mix] = sequences;
  const auto& [bonus, k_k, k_a, norm_weight, norm_bias] = weights;
  require(r && w && k && v && bonus && (version == 4 || (norm_weight && norm_bias)) &&
              (version < 7 || (a && k_k && k_a && !v_first == !v_mix)),
          "an input of the recurrence is missing");
  const Sequences size = sequences_of(*r);
  const int batch = size.batch, width = size.width, heads = state.ndim() > 1 ? state.shape(1) : 0;
  const int head = version == 4 ? 0 : head_size(width, heads);
  const bool w_varies = version >= 7 || (version != 4 && w->ndim() > 1);
  const mx::Shape cells =
      version == 4 ? mx::Shape{batch, 3, width} : mx::Shape{batch, heads, head, head};

  Call call;
  std::array<Input<const float>, 8> s;
  std::array<Input<const float>, 5> p;
  for (size_t i = 0; i < s.size(); ++i) {
    s[i] = call.add(sequences[i], &sequences[i] == &w && !w_varies ? mx::Shape{width} : r->shape());
  }
  for (size_t i = 0; i < p.size(); ++i) p[i] = call.add(weights[i], {width});
  const auto before = call.add(state, cells);
  const auto kernel = version == 4 ? kernels->wkv4 : version < 7 ? kernels->wkv6 : kernels->wkv7;
  return call.schedule({{r->shape()}, {cells}}, [=, *this](auto in, auto out) {
    kernel(*pool, size,
           {heads, s[0](in), s[1](in), s[2](in), s[3](in), s[4](in), s[5](in), s[6](in), s[7](in),
            w_varies, p[0](in), p[1](in), p[2](in), p[3](in), p[4](in), before(in), floats(out[0]),
            floats(out[1])});
  });
}

}  // namespace runner

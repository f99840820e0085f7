// The Python module. backends/_native.pyi gives its signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <new>
#include <string_view>

#include "engine.h"
#include "process.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace runner;

namespace {

// Weights arrive as NumPy matrices, so that they are read straight from the mapped file.
template <class T>
using Host = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// `bytes` has a row of bytes for each row of weights.
Dense dense_of(const Host<const uint8_t>& bytes, Format format) {
  const Size item = bits_of(format) / 8;
  require(!is_quantized(format) && bytes.shape(1) % item == 0, "expected rows of floats");
  return {format, Size(bytes.shape(0)), Size(bytes.shape(1)) / item, bytes.data()};
}

template <class Word, class Short>
std::pair<Affine, Matrix> affine_of(Host<Word>& words, Host<Short>& scales, Host<Short>& biases,
                                    Format format) {
  const Size rows = words.shape(0), inputs = words.shape(1) * 32 / bits_of(format);
  const Size groups = scales.shape(1);
  require(is_quantized(format) && groups > 0 && inputs > 0 && inputs % (32 * groups) == 0 &&
              inputs / groups <= 256,
          "groups must hold a multiple of 32 weights, up to 256");
  for (const auto* part : {&scales, &biases}) {
    require(Size(part->shape(0)) == rows && Size(part->shape(1)) == groups,
            "expected a scale and a bias for each group");
  }
  return {{const_cast<uint32_t*>(words.data()), const_cast<uint16_t*>(scales.data()),
           const_cast<uint16_t*>(biases.data())},
          {format, rows, inputs, inputs / groups, nullptr}};
}

PackedMatrix pack(const Engine& engine, Host<const uint8_t> bytes, Format format) {
  return engine.pack(dense_of(bytes, format));
}

PackedMatrix pack_quantized(const Engine& engine, Host<const uint32_t> words,
                            Host<const uint16_t> scales, Host<const uint16_t> biases,
                            Format format) {
  const auto [affine, layout] = affine_of(words, scales, biases, format);
  return engine.pack_quantized(affine, layout);
}

void quantize(const Engine& engine, Host<const uint8_t> bytes, Format from, Host<uint32_t> words,
              Host<uint16_t> scales, Host<uint16_t> biases, Format to) {
  const Dense dense = dense_of(bytes, from);
  const auto [affine, layout] = affine_of(words, scales, biases, to);
  require(layout.outputs == dense.rows && layout.inputs == dense.columns && layout.group == kGroup,
          "the results do not fit the weights");
  engine.kernels->quantize(*engine.pool, dense, to, affine);
}

// Updates `h` and `c`, which are the rows of `state`, and writes each step's `h` to `states`.
void lstm(const Engine& engine, const PackedMatrix& weight, Host<const float> inputs,
          Host<float> state, Host<float> states) {
  const size_t time = inputs.shape(0), size = weight.matrix.inputs;
  require(!is_quantized(weight.matrix.format) && size_t(weight.matrix.outputs) == 4 * size &&
              inputs.shape(1) == 4 * size && state.shape(0) == 2 && state.shape(1) == size &&
              states.shape(0) == time && states.shape(1) == size,
          "the LSTM's weights, inputs and state differ in size");
  nb::gil_scoped_release unlocked;
  engine.kernels->lstm(weight.matrix, time, inputs.data(), state.data(), state.data() + size,
                       states.data());
}

// `suppress` has one row, and `bans` a row of TimestampBans for each row of `logits` and of `y`.
void timestamp_rules(const Engine& engine, Host<const float> logits, Host<const float> suppress,
                     Size eot, Size begin, Host<const int32_t> bans, Host<float> y) {
  const size_t rows = logits.shape(0), size = logits.shape(1);
  require(suppress.size() == size && y.shape(0) == rows && y.shape(1) == size &&
              bans.shape(0) == rows && bans.shape(1) * sizeof(int32_t) == sizeof(TimestampBans) &&
              0 <= eot && eot <= begin && size_t(begin) <= size,
          "the logits, their rules and the vocabulary differ in size");
  engine.kernels->timestamp_rules(*engine.pool, rows, size, logits.data(), suppress.data(), eot,
                                  begin, reinterpret_cast<const TimestampBans*>(bans.data()),
                                  y.data());
}

// `ids` and `log_totals` are (rows, 1).
void likeliest(const Engine& engine, Host<const float> logits, Host<int32_t> ids,
               std::optional<Host<float>> log_totals) {
  const size_t rows = logits.shape(0);
  require(ids.size() == rows && (!log_totals || log_totals->size() == rows),
          "expected a result for each row");
  engine.kernels->likeliest(*engine.pool, rows, logits.shape(1), logits.data(), ids.data(),
                            log_totals ? log_totals->data() : nullptr);
}

// Of an exception in a kernel, MLX keeps only the message, and throws that from `mx.eval`. This
// module shares MLX's nanobind domain, so it can give a failed allocation its type back.
void restore_memory_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::runtime_error& error) {
    if (std::string_view(error.what()) != std::bad_alloc().what()) throw;
    PyErr_NoMemory();
  }
}

std::vector<std::string> builds() {
  std::vector<std::string> names;
  for (auto build = supported_kernels(); *build; ++build) names.push_back((*build)->name);
  return names;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::module_::import_("mlx.core");
  nb::register_exception_translator(restore_memory_error);
  module.def("builds", builds);
  module.def("check_mlx_allocations", check_mlx_allocations);
  module.def("park_daemon_threads", park_daemon_threads);
  module.def("guard_thread", guard_thread);
  module.def("guarded_call", [](nb::handle function, nb::args arguments) {
    PyObject* result = guarded_call(function.ptr(), arguments.ptr());
    if (!result) throw nb::python_error();
    return nb::steal(result);
  });
  module.def("keep_cuda_at_exit", keep_cuda_at_exit);

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("gelu", Activation::kGelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid)
      .value("silu", Activation::kSilu)
      .value("tanh", Activation::kTanh);

  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def_prop_ro("nbytes", [](const PackedMatrix& packed) { return packed.matrix.bytes(); });

  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::string&, int>())
      .def("pack", pack)
      .def("pack_quantized", pack_quantized)
      .def("for_sparse_inputs", &Engine::for_sparse_inputs)
      .def("quantize", quantize)
      .def("lstm", lstm)
      .def("timestamp_rules", timestamp_rules)
      .def("likeliest", likeliest, "logits"_a, "ids"_a, "log_totals"_a.none())
      .def("linears", &Engine::linears, "inputs"_a, "projections"_a, "gate"_a.none(),
           "residual"_a.none(), "norm"_a.none(), "sparse"_a)
      .def("feed_forward", &Engine::feed_forward)
      .def("layer_norm", &Engine::layer_norm, "x"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a)
      .def("unfold", &Engine::unfold)
      .def("token_shift", &Engine::token_shift)
      .def("keys_values", &Engine::keys_values)
      .def("new_keys_values", &Engine::new_keys_values)
      .def("store_keys_values", &Engine::store_keys_values)
      .def("attention", &Engine::attention, "queries"_a, "keys"_a, "values"_a, "items"_a.none(),
           "spans"_a.none())
      .def("new_cache", &Engine::new_cache)
      .def("cached_attention", &Engine::cached_attention)
      .def("wkv", &Engine::wkv);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::function<Arrays(const Arrays&)>&, const Arrays&>())
      .def_static("signature",
                  [](const Arrays& inputs) {
                    const std::string signature = Program::signature(inputs);
                    return nb::bytes(signature.data(), signature.size());
                  })
      .def("__call__", &Program::operator());
}

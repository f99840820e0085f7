#include "primitive.h"

#include <cstring>
#include <stdexcept>

#include "kernels/memory.h"
#include "mlx/backend/cpu/encoder.h"

namespace runner {
namespace {

// MLX aligns memory to 8 bytes, which would make every vector straddle two cache lines.
void allocate_aligned(mx::array& array) {
  mx::array whole(array.shape(), array.dtype(), nullptr, {});
  whole.set_data(mx::allocator::malloc(array.nbytes() + kLine));
  const auto skip = -reinterpret_cast<uintptr_t>(whole.data<std::byte>()) % kLine;
  array.copy_shared_buffer(whole, whole.strides(), whole.flags(), whole.size(),
                           skip / array.itemsize());
}

// An input with arbitrary strides, and where its contiguous copy goes.
struct Gather {
  const std::byte* from;
  std::byte* to;
  mx::Shape shape;
  mx::Strides strides;
  Size item;

  std::byte* copy(size_t axis, const std::byte* source, std::byte* target) const {
    if (axis == shape.size())
      return static_cast<std::byte*>(std::memcpy(target, source, item)) + item;
    for (Size i = 0; i < shape[axis]; ++i) {
      target = copy(axis + 1, source + i * strides[axis] * item, target);
    }
    return target;
  }
};

}  // namespace

void KernelPrimitive::eval_cpu(const Arrays& inputs, Arrays& outputs) {
  auto& encoder = mx::cpu::get_command_encoder(stream());
  std::vector<void*> in, out;
  std::vector<Gather> gathers;
  std::vector<Size> result_bytes(outputs.size());  // 0 for an output that is written in place
  for (mx::array input : inputs) {
    if (input.size() == 0) {
      in.push_back(nullptr);
    } else if (input.flags().row_contiguous) {
      in.push_back(input.data<std::byte>());
    } else {
      mx::array copy(input.shape(), input.dtype(), nullptr, {});
      allocate_aligned(copy);
      gathers.push_back({input.data<std::byte>(), copy.data<std::byte>(), input.shape(),
                         input.strides(), Size(input.itemsize())});
      in.push_back(copy.data<std::byte>());
      encoder.add_temporary(std::move(copy));
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const int source = operation->outputs[i].in_place_of; source < 0) {
      allocate_aligned(outputs[i]);
      result_bytes[i] = outputs[i].nbytes();
    } else if (inputs[source].flags().row_contiguous) {
      outputs[i].copy_shared_buffer(inputs[source]);
    } else {
      throw std::invalid_argument("a cache or a pool must come from new_cache or new_keys_values");
    }
    out.push_back(outputs[i].data<std::byte>());
    encoder.add_temporary(outputs[i]);  // an unused output is still written
  }
  encoder.dispatch([operation = operation, in = std::move(in), out = std::move(out),
                    gathers = std::move(gathers), result_bytes = std::move(result_bytes)] {
    for (const Gather& gather : gathers) gather.copy(0, gather.from, gather.to);
    try {
      operation->run(in.data(), out.data());
    } catch (...) {
      // NumPy drops an error that it meets while converting a lazy array. It then finds NaNs.
      for (size_t i = 0; i < out.size(); ++i) std::memset(out[i], 0xff, result_bytes[i]);
      throw;
    }
  });
}

void KernelPrimitive::eval_gpu(const Arrays&, Arrays&) {
  throw std::logic_error("the accelerate kernels run on the CPU");
}

mx::Stream cpu_stream() { return mx::default_stream(mx::Device::cpu); }

Arrays schedule(std::shared_ptr<const Operation> operation, const Arrays& inputs) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const Output& output : operation->outputs) {
    shapes.push_back(output.shape);
    dtypes.push_back(output.dtype);
  }
  auto primitive = std::make_shared<KernelPrimitive>(cpu_stream(), std::move(operation));
  return mx::array::make_arrays(std::move(shapes), dtypes, std::move(primitive), inputs);
}

}  // namespace runner

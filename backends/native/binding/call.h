// Collects a kernel's inputs, checking each shape before any pointer is taken.
#pragma once

#include <optional>
#include <sstream>
#include <stdexcept>

#include "mlx/ops.h"
#include "mlx/utils.h"
#include "primitive.h"

namespace runner {

using MaybeArray = std::optional<mx::array>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Finds an input among the pointers that an operation is run with; null if it was left out.
template <class T>
struct Input {
  int index = -1;
  T* operator()(void* const* in) const { return index < 0 ? nullptr : static_cast<T*>(in[index]); }
};

inline float* floats(void* pointer) { return static_cast<float*>(pointer); }

class Call {
 public:
  // An array of exactly this shape, converted to `dtype`.
  template <class T = const float>
  Input<T> add(const MaybeArray& array, const mx::Shape& shape, mx::Dtype dtype = mx::float32) {
    if (!array) return {};
    if (array->shape() != shape) {
      std::ostringstream message;
      message << "expected an array of shape " << shape << ", not " << array->shape();
      throw std::invalid_argument(message.str());
    }
    inputs_.push_back(mx::astype(*array, dtype, cpu_stream()));
    return {int(inputs_.size()) - 1};
  }

  // An array that broadcasts to `shape`. Leading axes of size 1 need no node in the graph.
  Input<const float> broadcast(const MaybeArray& array, const mx::Shape& shape) {
    if (!array) return {};
    mx::Shape padded = array->shape();
    while (padded.size() < shape.size()) padded.insert(padded.begin(), 1);
    if (padded == shape) return add(array, array->shape());
    return add(mx::broadcast_to(*array, shape, cpu_stream()), shape);
  }

  Arrays schedule(std::vector<Output> outputs, decltype(Operation::run) run) const {
    auto operation =
        std::make_shared<const Operation>(Operation{std::move(outputs), std::move(run)});
    return runner::schedule(std::move(operation), inputs_);
  }

 private:
  Arrays inputs_;
};

}  // namespace runner

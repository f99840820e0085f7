// Runs a kernel as a node of MLX's lazy graph.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "mlx/array.h"
#include "mlx/primitives.h"

namespace runner {

namespace mx = mlx::core;

using Arrays = std::vector<mx::array>;

struct Output {
  mx::Shape shape;
  mx::Dtype dtype = mx::float32;
  int in_place_of = -1;  // the input whose memory it takes over, if any
};

// A kernel call with its sizes bound. `run` gets contiguous inputs and room for the outputs.
struct Operation {
  std::vector<Output> outputs;
  std::function<void(void* const* inputs, void* const* outputs)> run;
  bool is_fused = false;  // a program's run of kernels, which holds the graph's working memory
};

class KernelPrimitive : public mx::Primitive {
 public:
  KernelPrimitive(mx::Stream stream, std::shared_ptr<const Operation> operation)
      : mx::Primitive(stream), operation(std::move(operation)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override;
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override;
  const char* name() const override { return "RunnerKernel"; }

  const std::shared_ptr<const Operation> operation;
};

mx::Stream cpu_stream();

// The operation's lazy outputs.
Arrays schedule(std::shared_ptr<const Operation> operation, const Arrays& inputs);

}  // namespace runner

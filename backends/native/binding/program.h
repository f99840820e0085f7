// A traced function, recorded once and replayed on other arrays of the same shapes.
//
// Building and scheduling a node costs MLX about as long as a small kernel runs, and a token
// takes over a hundred of them. So each run of consecutive kernels is fused into one node, which
// reuses one block of working memory. Any other MLX primitive stays a node of its own.
#pragma once

#include <optional>
#include <string>

#include "primitive.h"

namespace runner {

class Program {
 public:
  // Calls `function` on placeholders shaped like `examples`, and records the graph that it builds.
  Program(const std::function<Arrays(const Arrays&)>& function, const Arrays& examples);

  // Equal for two lists of inputs if one program serves both: their shapes and dtypes, and the
  // calling thread's stream, since an MLX primitive runs only on the thread that made it.
  static std::string signature(const Arrays& inputs);

  Arrays operator()(const Arrays& inputs) const;

 private:
  // One node of the replayed graph. It reads and writes values, which are numbered.
  struct Node {
    std::shared_ptr<const Operation> fused;    // a run of kernels,
    std::shared_ptr<mx::Primitive> primitive;  // or else any other primitive
    std::vector<size_t> inputs, outputs;
    std::vector<mx::Shape> shapes;  // of the primitive's outputs
    std::vector<mx::Dtype> dtypes;
  };
  struct Recorder;

  std::string signature_;
  std::vector<std::optional<mx::array>> constants_;  // by value; the inputs are the first values
  std::vector<Node> nodes_;
  std::vector<size_t> outputs_;
};

}  // namespace runner

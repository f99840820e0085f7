// A whole graph of kernels as one primitive.
//
// Building and scheduling a node costs MLX about as long as a small kernel runs, and a token
// takes over a hundred of them. A program pays that once, and reuses one block of working memory.
#pragma once

#include "primitive.h"

namespace runner {

class Program {
 public:
  // Stand-ins for `examples`, on which to build the graph to record. They cannot be evaluated.
  static Arrays placeholders(const Arrays& examples);

  // Records how `outputs` follow from the placeholders. The graph must hold kernels alone.
  Program(const Arrays& placeholders, const Arrays& outputs);

  Arrays operator()(const Arrays& inputs) const;

 private:
  std::vector<Output> inputs_;
  std::shared_ptr<const Operation> operation_;
};

}  // namespace runner

#include "program.h"

#include <algorithm>
#include <map>
#include <span>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>

#include "kernels/kernels.h"
#include "kernels/memory.h"

namespace runner {
namespace {

// Where an array lives while a run of kernels executes.
struct Buffer {
  enum Kind { kInput, kOutput, kConstant, kWorking } kind;
  Size bytes = 0;
  Size at = 0;  // an index among its kind, or for working memory an offset
  size_t last_step = 0;
};

struct Step {
  std::shared_ptr<const Operation> operation;
  std::vector<size_t> inputs, outputs;  // buffers
};

// A run of kernels, and the memory that they pass their results in.
struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  Arrays constants;
  Size working_bytes = 0;

  void run(void* const* inputs, void* const* outputs) const {
    std::byte* working = scratch(Scratch::kGraph, working_bytes);
    const auto address = [&](size_t index) -> void* {
      const Buffer& buffer = buffers[index];
      if (buffer.kind == Buffer::kInput) return inputs[buffer.at];
      if (buffer.kind == Buffer::kOutput) return outputs[buffer.at];
      if (buffer.kind == Buffer::kWorking) return working + buffer.at;
      return const_cast<std::byte*>(constants[buffer.at].data<std::byte>());
    };
    std::vector<void*> in, out;
    for (const Step& step : steps) {
      in.resize(step.inputs.size());
      out.resize(step.outputs.size());
      std::transform(step.inputs.begin(), step.inputs.end(), in.begin(), address);
      std::transform(step.outputs.begin(), step.outputs.end(), out.begin(), address);
      step.operation->run(in.data(), out.data());
    }
  }

  // Gives working buffers offsets. One that has been read for the last time is used again.
  void lay_out() {
    std::multimap<Size, Size> spare;  // size to offset
    std::multimap<size_t, const Buffer*> ending;
    for (size_t index = 0; index < steps.size(); ++index) {
      const Step& step = steps[index];
      for (size_t i = 0; i < step.outputs.size(); ++i) {
        Buffer& buffer = buffers[step.outputs[i]];
        if (buffer.kind != Buffer::kWorking || step.operation->outputs[i].in_place_of >= 0)
          continue;
        if (const auto least = spare.lower_bound(buffer.bytes); least != spare.end()) {
          // Of the smallest that fit, the last one freed is the likeliest in cache.
          const auto [bytes, at] = *std::prev(spare.upper_bound(least->first));
          spare.erase(std::prev(spare.upper_bound(bytes)));
          buffer.at = at;
          if (bytes > buffer.bytes) spare.emplace(bytes - buffer.bytes, at + buffer.bytes);
        } else {
          buffer.at = working_bytes;
          working_bytes += buffer.bytes;
        }
        ending.emplace(std::max(buffer.last_step, index), &buffer);
      }
      for (auto [end, stop] = ending.equal_range(index); end != stop; ++end) {
        spare.emplace(end->second->bytes, end->second->at);
      }
    }
  }
};

// Stands for a function's input while the function is traced.
struct Placeholder : mx::Primitive {
  using mx::Primitive::Primitive;
  void eval_cpu(const Arrays&, Arrays&) override {
    throw std::invalid_argument("a compiled function cannot read the values of its arguments");
  }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }
  const char* name() const override { return "RunnerPlaceholder"; }
};

bool is_constant(const mx::array& array) {
  return !array.has_primitive() || array.status() != mx::array::Status::unscheduled;
}

// The kernel that computes `array`, or null if it is not one that can join a run.
std::shared_ptr<const Operation> fusable_kernel(const mx::array& array) {
  const auto* kernel = dynamic_cast<const KernelPrimitive*>(array.primitive_ptr().get());
  return kernel && !kernel->operation->is_fused ? kernel->operation : nullptr;
}

// One output of each node between `inputs` and `outputs`, after those of the nodes that it reads.
// It keeps its own stack, since a recurrence in plain operations is many thousands of nodes deep.
Arrays topological_order(const Arrays& inputs, const Arrays& outputs) {
  std::unordered_set<uintptr_t> seen;
  for (const mx::array& input : inputs) seen.insert(input.id());
  std::vector<std::pair<mx::array, size_t>> stack;  // a node, and its next input to visit
  const auto visit = [&](const mx::array& array) {
    if (is_constant(array) || seen.contains(array.id())) return;
    for (const mx::array& sibling : array.outputs()) seen.insert(sibling.id());
    stack.emplace_back(array, 0);
  };
  Arrays order;
  for (const mx::array& output : outputs) {
    for (visit(output); !stack.empty();) {
      if (auto& [node, next] = stack.back(); next < node.inputs().size()) {
        visit(node.inputs()[next++]);
      } else {
        order.push_back(std::move(node));
        stack.pop_back();
      }
    }
  }
  return order;
}

}  // namespace

// Turns a traced graph into a program's nodes.
struct Program::Recorder {
  Program& program;
  std::unordered_map<uintptr_t, size_t> value_of = {};     // by array id
  std::unordered_map<uintptr_t, size_t> last_reader = {};  // by array id: an index in the order

  void record(const Arrays& inputs, const Arrays& outputs) {
    for (const mx::array& input : inputs) new_value(input);
    const Arrays order = topological_order(inputs, outputs);
    for (size_t index = 0; index < order.size(); ++index) {
      for (const mx::array& input : order[index].inputs()) last_reader[input.id()] = index;
    }
    for (const mx::array& output : outputs) last_reader[output.id()] = order.size();
    for (size_t first = 0, end; first < order.size(); first = end) {
      end = std::find_if_not(order.begin() + first, order.end(), fusable_kernel) - order.begin();
      if (end > first) {
        add_kernels(std::span(order).subspan(first, end - first), end);
      } else {
        add_primitive(order[end++]);
      }
    }
    for (const mx::array& output : outputs) program.outputs_.push_back(value(output));
  }

  size_t new_value(const mx::array& array) {
    program.constants_.emplace_back();
    return value_of[array.id()] = program.constants_.size() - 1;
  }

  // An array that is no input and that no node has made is a constant.
  size_t value(mx::array array) {
    if (!value_of.contains(array.id())) {
      array.eval();
      const size_t index = new_value(array);
      program.constants_[index] = array;
    }
    return value_of[array.id()];
  }

  void add_primitive(const mx::array& array) {
    Node& node = program.nodes_.emplace_back();
    node.primitive = array.primitive_ptr();
    for (const mx::array& input : array.inputs()) node.inputs.push_back(value(input));
    for (const mx::array& output : array.outputs()) {
      node.outputs.push_back(new_value(output));
      node.shapes.push_back(output.shape());
      node.dtypes.push_back(output.dtype());
    }
  }

  // Fuses `kernels`, which end before index `end` of the order, into one node.
  void add_kernels(std::span<const mx::array> kernels, size_t end) {
    Node& node = program.nodes_.emplace_back();
    const auto plan = std::make_shared<Plan>();
    std::unordered_map<uintptr_t, size_t> buffer_of;
    const auto add_buffer = [&](const mx::array& array, Buffer::Kind kind, size_t at) {
      plan->buffers.push_back({kind, round_up(array.nbytes(), kLine), Size(at)});
      return buffer_of[array.id()] = plan->buffers.size() - 1;
    };
    // Weights stay in the plan, so that MLX does not visit each of them at every call.
    const auto read = [&](const mx::array& array, bool overwritten) {
      if (buffer_of.contains(array.id())) return buffer_of[array.id()];
      const size_t source = value(array);
      if (program.constants_[source] && array.flags().row_contiguous && array.size() &&
          !overwritten) {
        plan->constants.push_back(array);
        return add_buffer(array, Buffer::kConstant, plan->constants.size() - 1);
      }
      node.inputs.push_back(source);
      return add_buffer(array, Buffer::kInput, node.inputs.size() - 1);
    };

    for (const mx::array& kernel : kernels) {
      Step step{fusable_kernel(kernel), {}, {}};
      const std::vector<Output>& results = step.operation->outputs;
      for (const mx::array& input : kernel.inputs()) {
        const auto takes_over = [&](const Output& result) {
          return result.in_place_of == int(step.inputs.size());
        };
        step.inputs.push_back(read(input, std::any_of(results.begin(), results.end(), takes_over)));
        plan->buffers[step.inputs.back()].last_step = plan->steps.size();
      }
      for (const mx::array& output : kernel.outputs()) {
        const int source = results[step.outputs.size()].in_place_of;
        step.outputs.push_back(source < 0 ? add_buffer(output, Buffer::kWorking, 0)
                                          : buffer_of[output.id()] = step.inputs[source]);
      }
      plan->steps.push_back(std::move(step));
    }

    Operation fused{{}, [plan](auto in, auto out) { plan->run(in, out); }, true};
    for (const mx::array& kernel : kernels) {
      for (const mx::array& output : kernel.outputs()) {
        if (last_reader[output.id()] < end) continue;
        Buffer& buffer = plan->buffers[buffer_of[output.id()]];
        if (buffer.kind == Buffer::kOutput || buffer.kind == Buffer::kConstant) {
          throw std::invalid_argument("a compiled function reads a cache that it has used up");
        }
        const bool in_place = buffer.kind == Buffer::kInput;
        if (!in_place) buffer = {Buffer::kOutput, 0, Size(fused.outputs.size())};
        fused.outputs.push_back({output.shape(), output.dtype(), in_place ? int(buffer.at) : -1});
        node.outputs.push_back(new_value(output));
      }
    }
    plan->lay_out();
    node.fused = std::make_shared<const Operation>(std::move(fused));
  }
};

Program::Program(const std::function<Arrays(const Arrays&)>& function, const Arrays& examples)
    : signature_(signature(examples)) {
  Arrays placeholders;
  for (const mx::array& example : examples) {
    placeholders.emplace_back(example.shape(), example.dtype(),
                              std::make_shared<Placeholder>(cpu_stream()), Arrays{});
  }
  Recorder{*this}.record(placeholders, function(placeholders));
}

std::string Program::signature(const Arrays& inputs) {
  std::vector<int> numbers = {cpu_stream().index};
  for (const mx::array& input : inputs) {
    numbers.push_back(int(input.dtype().val()));
    numbers.push_back(input.ndim());
    numbers.insert(numbers.end(), input.shape().begin(), input.shape().end());
  }
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int)};
}

Arrays Program::operator()(const Arrays& inputs) const {
  if (signature(inputs) != signature_) {
    throw std::invalid_argument("the program was recorded for other shapes or another thread");
  }
  std::vector<std::optional<mx::array>> values(constants_.size());
  std::copy(inputs.begin(), inputs.end(), values.begin());
  const auto gather = [&](const std::vector<size_t>& indices) {
    Arrays arrays;
    arrays.reserve(indices.size());
    for (const size_t index : indices)
      arrays.push_back(values[index] ? *values[index] : *constants_[index]);
    return arrays;
  };
  for (const Node& node : nodes_) {
    const Arrays in = gather(node.inputs);
    Arrays out = node.fused ? schedule(node.fused, in)
                            : mx::array::make_arrays(node.shapes, node.dtypes, node.primitive, in);
    for (size_t i = 0; i < out.size(); ++i) values[node.outputs[i]] = std::move(out[i]);
  }
  return gather(outputs_);
}

}  // namespace runner

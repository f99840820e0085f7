#include "program.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <unordered_map>

#include "kernels/kernels.h"
#include "kernels/memory.h"

namespace runner {
namespace {

// Where an array of the graph lives while the program runs.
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
        if (const auto after = spare.upper_bound(buffer.bytes); spare.contains(buffer.bytes)) {
          buffer.at = std::prev(after)->second;  // the last one freed is the likeliest in cache
          spare.erase(std::prev(after));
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

// Walks a graph, and adds each kernel to the plan after those it depends on.
struct Recorder {
  Plan& plan;
  std::unordered_map<uintptr_t, size_t> buffer_of = {};

  size_t add(const mx::array& array, Buffer::Kind kind, Size at = 0) {
    plan.buffers.push_back({kind, round_up(array.nbytes(), kLine), at});
    return buffer_of[array.id()] = plan.buffers.size() - 1;
  }

  size_t visit(mx::array array) {
    if (const auto known = buffer_of.find(array.id()); known != buffer_of.end())
      return known->second;
    if (!array.has_primitive() && array.flags().row_contiguous) {
      array.wait();
      plan.constants.push_back(array);
      return add(array, Buffer::kConstant, plan.constants.size() - 1);
    }
    const auto* kernel = dynamic_cast<const KernelPrimitive*>(array.primitive_ptr().get());
    if (!kernel) throw std::invalid_argument("a compiled graph may hold only kernels");
    Step step{kernel->operation, {}, {}};
    for (const mx::array& input : array.inputs()) step.inputs.push_back(visit(input));
    for (const size_t input : step.inputs) plan.buffers[input].last_step = plan.steps.size();
    for (const mx::array& output : array.outputs()) {
      const int source = step.operation->outputs[step.outputs.size()].in_place_of;
      step.outputs.push_back(source < 0 ? add(output, Buffer::kWorking)
                                        : buffer_of[output.id()] = step.inputs[source]);
    }
    plan.steps.push_back(std::move(step));
    return buffer_of[array.id()];
  }
};

}  // namespace

Arrays Program::placeholders(const Arrays& examples) {
  Operation refuse{{}, [](auto, auto) { throw std::logic_error("a placeholder has no values"); }};
  for (const mx::array& example : examples)
    refuse.outputs.push_back({example.shape(), example.dtype()});
  return schedule(std::make_shared<const Operation>(std::move(refuse)), {});
}

Program::Program(const Arrays& placeholders, const Arrays& outputs) {
  auto plan = std::make_shared<Plan>();
  Recorder recorder{*plan};
  for (const mx::array& input : placeholders) {
    recorder.add(input, Buffer::kInput, inputs_.size());
    inputs_.push_back({input.shape(), input.dtype()});
  }
  Operation whole{{}, [plan](auto in, auto out) { plan->run(in, out); }};
  for (const mx::array& output : outputs) {
    Buffer& buffer = plan->buffers[recorder.visit(output)];
    if (buffer.kind == Buffer::kInput) {
      whole.outputs.push_back({output.shape(), output.dtype(), int(buffer.at)});
    } else if (buffer.kind == Buffer::kWorking) {
      buffer = {Buffer::kOutput, 0, Size(whole.outputs.size())};
      whole.outputs.push_back({output.shape(), output.dtype()});
    } else {
      throw std::invalid_argument("a compiled graph must compute each of its outputs, once");
    }
  }
  plan->lay_out();
  operation_ = std::make_shared<const Operation>(std::move(whole));
}

Arrays Program::operator()(const Arrays& inputs) const {
  const auto alike = [](const mx::array& input, const Output& recorded) {
    return input.shape() == recorded.shape && input.dtype() == recorded.dtype;
  };
  if (!std::equal(inputs.begin(), inputs.end(), inputs_.begin(), inputs_.end(), alike)) {
    throw std::invalid_argument("the program was recorded for other shapes");
  }
  return schedule(operation_, inputs);
}

}  // namespace runner

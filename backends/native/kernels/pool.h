// A work-stealing thread pool for parallel loops.
#pragma once

#include <cstddef>
#include <memory>

namespace runner {

using Size = std::ptrdiff_t;

// Each thread starts on its own range of tasks, so that it reads memory in order, and then steals
// from the others' ranges. The caller works too. A descheduled thread delays nothing unless it
// holds a task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  Size threads() const;

  // Calls task(0) to task(count - 1), and returns when all are done. If any throws, so does
  // this, and the rest may not have run.
  template <class Task>
  void run(Size count, const Task& task) {
    run(count, &task,
        [](const void* self, Size index) { (*static_cast<const Task*>(self))(index); });
  }

  // Calls task(index) for each index, `chunk` of them to a thread at a time.
  template <class Task>
  void run_chunked(Size count, Size chunk, const Task& task) {
    run((count + chunk - 1) / chunk, [&](Size part) {
      for (Size index = part * chunk; index < count && index < (part + 1) * chunk; ++index) {
        task(index);
      }
    });
  }

 private:
  void run(Size count, const void* task, void (*call)(const void*, Size));

  struct Shared;
  std::unique_ptr<Shared> shared_;
};

}  // namespace runner

#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace runner {
namespace {

// Long enough to span Python's work between two tokens: waking a thread costs tens of µs.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

// Waits a few µs for `ready`, then offers the core to whoever else wants it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int turn = 0; turn < 128; ++turn) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

struct Pool::Shared {
  // The job. A thread reads it only while it holds one of its tasks, so it cannot change.
  const void* task = nullptr;
  void (*call)(const void*, Size) = nullptr;
  Size count = 0;

  alignas(64) std::atomic<Size> untaken{0};
  alignas(64) std::atomic<Size> unfinished{0};
  alignas(64) std::atomic<int> sleepers{0};
  bool closing = false;
  std::mutex one_job, sleep;
  std::condition_variable wake;
  std::vector<std::thread> workers;

  void take_tasks() {
    for (Size left = untaken.load(); left > 0;) {
      if (!untaken.compare_exchange_weak(left, left - 1)) continue;
      call(task, count - left);
      unfinished.fetch_sub(1);
      left = untaken.load();
    }
  }

  // False when the pool is closing.
  bool await_tasks() {
    const auto has_tasks = [this] { return untaken.load() > 0; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      if (spin(has_tasks)) return true;
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(sleep);
    ++sleepers;
    if (!closing && !has_tasks()) wake.wait(lock);
    --sleepers;
    return !closing;
  }
};

Pool::Pool(int threads) : shared_(std::make_unique<Shared>()) {
  try {
    while (this->threads() < threads) {
      shared_->workers.emplace_back([shared = shared_.get()] {
        while (shared->await_tasks()) shared->take_tasks();
      });
    }
  } catch (const std::system_error&) {
    // The system allows no more threads. Results do not depend on how many there are.
  }
}

Pool::~Pool() {
  {
    std::lock_guard lock(shared_->sleep);
    shared_->closing = true;
  }
  shared_->wake.notify_all();
  for (auto& worker : shared_->workers) worker.join();
}

Size Pool::threads() const { return shared_->workers.size() + 1; }

void Pool::run(Size count, const void* task, void (*call)(const void*, Size)) {
  Shared& shared = *shared_;
  if (count <= 1 || shared.workers.empty()) {
    for (Size index = 0; index < count; ++index) call(task, index);
    return;
  }
  std::lock_guard job(shared.one_job);
  shared.task = task;
  shared.call = call;
  shared.count = count;
  shared.unfinished = count;
  shared.untaken = count;
  if (shared.sleepers > 0) {
    std::lock_guard lock(shared.sleep);
    shared.wake.notify_all();
  }
  shared.take_tasks();
  while (!spin([&] { return shared.unfinished.load() == 0; })) {
  }
}

}  // namespace runner

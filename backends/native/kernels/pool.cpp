#include "pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace runner {
namespace {

using std::chrono::microseconds;

// Waking a thread costs tens of µs, so a wait spins before it sleeps. A worker spins through
// Python's work between two tokens, and the caller for about as long as one task takes.
constexpr microseconds kWorkerSpin(1000), kCallerSpin(200);

// Whether `ready` came true in time. If it `yields`, the thread offers its core every few µs.
template <class Ready>
bool spin(microseconds time, bool yields, const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int turn = 0; turn < 256; ++turn) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    if (yields) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A condition variable whose notification costs nothing while no thread is waiting.
class Signal {
 public:
  // Returns at the next notification, or at once if `ready`.
  template <class Ready>
  void sleep_unless(const Ready& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) condition_.wait(lock);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    mutex_.lock();  // a sleeper has now either seen `ready` or begun to wait
    mutex_.unlock();
    condition_.notify_all();
  }

 private:
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable condition_;
};

}  // namespace

struct Pool::Shared {
  // The job. A thread reads it only while it holds one of its tasks, so it cannot change.
  const void* task = nullptr;
  void (*call)(const void*, Size) = nullptr;

  // A range of the job's tasks: the `untaken` ones before `end`.
  struct alignas(64) Range {
    std::atomic<Size> untaken{0};
    Size end = 0;
  };
  std::vector<Range> ranges;  // one for each thread

  alignas(64) std::atomic<Size> jobs{0};
  alignas(64) std::atomic<Size> unfinished{0};
  std::atomic<bool> closing{false}, failed{false};
  std::exception_ptr error;  // the first that a task of this job threw
  Signal started, finished;
  std::mutex one_job;
  std::vector<std::thread> workers;
  const pid_t process = getpid();

  void take_tasks(size_t thread) {
    Size taken = 0;
    for (size_t turn = 0; turn < ranges.size(); ++turn) {
      Range& range = ranges[(thread + turn) % ranges.size()];
      for (Size left = range.untaken; left > 0;) {
        if (!range.untaken.compare_exchange_weak(left, left - 1)) continue;
        try {
          call(task, range.end - left--);
        } catch (...) {
          if (!failed.exchange(true)) error = std::current_exception();
        }
        ++taken;
      }
    }
    if (taken > 0 && (unfinished -= taken) == 0) finished.notify();
  }

  void work(size_t thread) {
    Size seen = 0;
    const auto has_work = [&] { return jobs != seen || closing; };
    while (!closing) {
      if (!spin(kWorkerSpin, true, has_work)) started.sleep_unless(has_work);
      seen = jobs;
      take_tasks(thread);
    }
  }
};

Pool::Pool(int threads) : shared_(std::make_unique<Shared>()) {
  shared_->ranges = std::vector<Shared::Range>(std::max(threads, 1));
  try {
    for (int thread = 1; thread < threads; ++thread) {
      shared_->workers.emplace_back(&Shared::work, shared_.get(), thread);
    }
  } catch (const std::exception&) {
    // The system allows no more threads. Results do not depend on how many there are.
  }
}

Pool::~Pool() {
  if (getpid() != shared_->process) {  // a forked child has no workers to wait for
    static_cast<void>(shared_.release());
    return;
  }
  shared_->closing = true;
  shared_->started.notify();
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
  shared.unfinished = count;
  const Size ranges = shared.ranges.size();
  for (Size i = 0; i < ranges; ++i) {
    shared.ranges[i].end = count * (i + 1) / ranges;
    shared.ranges[i].untaken = shared.ranges[i].end - count * i / ranges;
  }
  ++shared.jobs;
  shared.started.notify();
  shared.take_tasks(0);
  const auto done = [&] { return shared.unfinished == 0; };
  while (!spin(kCallerSpin, false, done)) shared.finished.sleep_unless(done);
  if (shared.failed) {
    shared.failed = false;
    std::rethrow_exception(std::exchange(shared.error, nullptr));
  }
}

}  // namespace runner

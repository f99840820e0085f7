#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace runner {
namespace {

using std::chrono::microseconds;

// Waking a thread costs tens of µs, so a wait starts awake. A worker's spans Python's work
// between two tokens. The caller's spans a task, unless the thread that holds it is put aside.
constexpr microseconds kWorkerSpin(1000), kCallerSpin(200);

// Whether `ready` came true in time. A `polite` thread offers its core to others every few µs.
template <class Ready>
bool spin(microseconds time, bool polite, const Ready& ready) {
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
    if (polite) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Where threads sleep. Ringing costs nothing while nobody does.
class Bell {
 public:
  // Returns at the next ring, or at once if `ready`.
  template <class Ready>
  void sleep_unless(const Ready& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) condition_.wait(lock);
    --sleepers_;
  }

  void ring() {
    if (sleepers_ == 0) return;
    mutex_.lock();  // a sleeper has now either seen the news or begun to wait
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

  // A run of the job's tasks: the `untaken` ones before `end`.
  struct alignas(64) Run {
    std::atomic<Size> untaken{0};
    Size end = 0;
  };
  std::vector<Run> runs;  // one for each thread

  alignas(64) std::atomic<Size> jobs{0};
  alignas(64) std::atomic<Size> unfinished{0};
  std::atomic<bool> closing{false};
  Bell started, finished;
  std::mutex one_job;
  std::vector<std::thread> workers;

  void take_tasks(size_t thread) {
    Size taken = 0;
    for (size_t turn = 0; turn < runs.size(); ++turn) {
      Run& run = runs[(thread + turn) % runs.size()];
      for (Size left = run.untaken; left > 0;) {
        if (!run.untaken.compare_exchange_weak(left, left - 1)) continue;
        call(task, run.end - left--);
        ++taken;
      }
    }
    if (taken > 0 && (unfinished -= taken) == 0) finished.ring();
  }

  void work(size_t thread) {
    Size seen = 0;
    const auto called = [&] { return jobs != seen || closing; };
    while (!closing) {
      if (!spin(kWorkerSpin, true, called)) started.sleep_unless(called);
      seen = jobs;
      take_tasks(thread);
    }
  }
};

Pool::Pool(int threads) : shared_(std::make_unique<Shared>()) {
  shared_->runs = std::vector<Shared::Run>(std::max(threads, 1));
  try {
    for (int thread = 1; thread < threads; ++thread) {
      shared_->workers.emplace_back(&Shared::work, shared_.get(), thread);
    }
  } catch (const std::system_error&) {
    // The system allows no more threads. Results do not depend on how many there are.
  }
}

Pool::~Pool() {
  shared_->closing = true;
  shared_->started.ring();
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
  const Size runs = shared.runs.size();
  for (Size i = 0; i < runs; ++i) {
    shared.runs[i].end = count * (i + 1) / runs;
    shared.runs[i].untaken = shared.runs[i].end - count * i / runs;
  }
  ++shared.jobs;
  shared.started.ring();
  shared.take_tasks(0);
  const auto done = [&] { return shared.unfinished == 0; };
  while (!spin(kCallerSpin, false, done)) shared.finished.sleep_unless(done);
}

}  // namespace runner

#include "process.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <new>
#include <thread>

#include "mlx/allocator.h"
#include "mlx/backend/cuda/cuda.h"
#include "mlx/compile_impl.h"
#include "mlx/memory.h"

namespace runner {

#ifdef __linux__
namespace {

using mlx::core::allocator::Allocator;
using mlx::core::allocator::Buffer;

Buffer (*unchecked_malloc)(Allocator*, size_t);

Buffer checked_malloc(Allocator* self, size_t size) {
  if (Buffer buffer = unchecked_malloc(self, size); buffer.ptr()) return buffer;
  mlx::core::clear_cache();
  if (Buffer buffer = unchecked_malloc(self, size); buffer.ptr()) return buffer;
  throw std::bad_alloc();
}

}  // namespace

// MLX has no hook for this, so its allocator is given a copy of its table of virtual functions with
// another `malloc`. The layout is the Itanium ABI's, for the one MLX release that we build against.
void check_mlx_allocations() {
  if (unchecked_malloc || mlx::core::cu::is_available()) return;
  constexpr int kHeader = 2;     // the offset to the object's top, and its type
  constexpr int kFunctions = 7;  // allocator.h's five, `malloc` first, and two destructors
  static void* table[kHeader + kFunctions];
  void* allocator = &mlx::core::allocator::allocator();
  void** functions;
  std::memcpy(&functions, allocator, sizeof functions);
  std::copy(functions - kHeader, functions + kFunctions, table);
  functions = table + kHeader;
  unchecked_malloc = reinterpret_cast<decltype(unchecked_malloc)>(functions[0]);
  functions[0] = reinterpret_cast<void*>(checked_malloc);
  std::memcpy(allocator, &functions, sizeof functions);
}

void keep_cuda_at_exit() {
  if (!mlx::core::cu::is_available()) return;
  const auto end = [](int status, void*) {
    std::fflush(nullptr);
    _exit(status);
  };
  on_exit(end, nullptr);  // the latest runs first
}
#else
void check_mlx_allocations() {}
void keep_cuda_at_exit() {}
#endif

namespace {

std::thread::id exiting;

void park_if_python_has_ended() {
  while (!Py_IsInitialized() && std::this_thread::get_id() != exiting) pause();
}

struct Parking {
  ~Parking() { park_if_python_has_ended(); }
};

}  // namespace

void park_daemon_threads() {
  exiting = std::this_thread::get_id();
  static const std::terminate_handler usual = std::get_terminate();
  std::set_terminate([] {
    park_if_python_has_ended();
    usual();
  });
}

void guard_thread() {
  mlx::core::detail::compile_cache();  // made first, so destroyed later
  thread_local Parking parking;
}

PyObject* guarded_call(PyObject* function, PyObject* arguments) {
  Parking parking;
  return PyObject_Call(function, arguments, nullptr);
}

}  // namespace runner

// Faults of the whole process that only native code can mend. See backends/process.py.
#pragma once

#include <Python.h>

namespace runner {

// MLX's CPU allocator returns null when memory runs out, and its operations write through that.
// From here on it throws std::bad_alloc, as the GPUs' allocators do.
void check_mlx_allocations();

// Call as Python exits. Before 3.14 it ends a daemon thread that asks for the GIL by unwinding its
// stack, which aborts the process if C++ is on it. From here on such a thread sleeps, as in 3.14.
void park_daemon_threads();

// Call in a thread that computes. If it ends after Python has, it sleeps too: MLX's
// cache of its compiled functions would ask for the GIL of an interpreter that has gone.
void guard_thread();

// For a function that C++ calls back. A thread that Python ends inside it sleeps there, before the
// callers' destructors free Python's objects with no GIL.
PyObject* guarded_call(PyObject* function, PyObject* arguments);

// Call as Python exits, if a daemon thread may still be inside MLX. With CUDA the process then ends
// before the static destructors, which would free the card's memory and streams under that thread.
void keep_cuda_at_exit();

}  // namespace runner

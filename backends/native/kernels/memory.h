// Memory for packed weights and for scratch space, aligned to cache lines.
#pragma once

#include <cstddef>
#include <memory>

#include "pool.h"

namespace runner {

constexpr Size kLine = 64;  // bytes

// Where the system has them. They are quicker to fault in and to stream through.
void prefer_huge_pages(std::byte* start, Size bytes);

// Uninitialised memory for packed weights, cut from huge pages.
std::shared_ptr<std::byte> allocate_weights(Size bytes);

// The kinds of scratch memory. One of each kind can be in use at the same time.
enum class Scratch { kGraph, kKernel, kTask };

// This thread's scratch memory of one kind, valid until it asks for that kind again.
std::byte* scratch(Scratch kind, Size bytes);

}  // namespace runner

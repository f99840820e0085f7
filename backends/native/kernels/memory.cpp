#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <new>

#include "kernels.h"

namespace runner {
namespace {

constexpr Size kHugePage = 2 << 20;
constexpr Size kSlab = 16 * kHugePage;

std::shared_ptr<std::byte> allocate(Size bytes) {
  const Size alignment = bytes < kHugePage ? kLine : kHugePage;
  auto* start = static_cast<std::byte*>(::operator new(bytes, std::align_val_t(alignment)));
  prefer_huge_pages(start, bytes);
  return {start, [alignment](std::byte* p) { ::operator delete(p, std::align_val_t(alignment)); }};
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] Size bytes) {
#ifdef MADV_HUGEPAGE
  const Size skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (bytes >= skipped + kHugePage) {
    madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

std::shared_ptr<std::byte> allocate_weights(Size bytes) {
#ifdef __SANITIZE_ADDRESS__
  return allocate(bytes);  // an overrun into the rest of a slab would go unseen
#endif
  static std::mutex mutex;
  static std::weak_ptr<std::byte> current;
  static Size used = 0;
  bytes = round_up(bytes, kLine);
  if (bytes > kSlab / 2) return allocate(bytes);
  std::lock_guard lock(mutex);
  auto slab = current.lock();
  if (!slab || used + bytes > kSlab) {
    current = slab = allocate(kSlab);
    used = 0;
  }
  used += bytes;
  return {slab, slab.get() + used - bytes};
}

std::byte* scratch(Scratch kind, Size bytes) {
  thread_local struct {
    std::shared_ptr<std::byte> start;
    Size bytes = 0;
  } spaces[3];
  auto& space = spaces[static_cast<int>(kind)];
  if (bytes > space.bytes) {
    space = {};
    space = {allocate(bytes), bytes};
  }
  return space.start.get();
}

}  // namespace runner

// Keeps a compute thread's largest freed tensors for its next step, and keeps the others from fragmenting the heap.
//
// glibc maps a block of 32 MiB or more afresh each time, whatever it is told, and every step would
// then fault each page of a large gradient in again.

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

namespace {

// With its header and alignment, a block a little under glibc's limit is over it.
constexpr size_t kLarge = 31 << 20;
// Few other blocks start at such an address, so freeing those takes no lock.
constexpr size_t kLargeAlignment = 1 << 20;

thread_local bool keeps_blocks = false;

// posix_memalign splits small pieces off each block. Those stay in glibc's caches and keep their neighbours from
// merging, so with tensors of changing sizes the heap grows far past what is in use.
void* allocate_aligned(size_t bytes) {
  if (bytes == 0) {
    return nullptr;
  }
  void* block = bytes <= PTRDIFF_MAX ? std::malloc(bytes + c10::gAlignment) : nullptr;
  TORCH_CHECK(block != nullptr, "not enough memory for ", bytes, " bytes");
  // malloc aligns to more than a pointer's size, so the block's address fits in before the data.
  auto* data = reinterpret_cast<void**>((reinterpret_cast<uintptr_t>(block) + c10::gAlignment) & -c10::gAlignment);
  data[-1] = block;
  return data;
}

void free_aligned(void* data) {
  if (data != nullptr) {
    std::free(static_cast<void**>(data)[-1]);
  }
}

class KeepingAllocator final : public c10::Allocator {
 public:
  // The allocator is never destroyed, since tensors may outlive static objects.
  static KeepingAllocator& instance() {
    static auto* only = new KeepingAllocator;
    return *only;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = keeps_blocks && bytes >= kLarge ? take(bytes) : allocate_aligned(bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  void* take(size_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex);
    for (auto block = kept.begin(); block != kept.end(); ++block) {
      if (void* data = *block; sizes.at(data) == bytes) {
        kept.erase(block);
        return data;
      }
    }
    // Kept blocks of as many bytes are freed first, so keeping large blocks does not raise their peak.
    for (size_t freed = 0; freed < bytes && !kept.empty(); kept.pop_front()) {
      freed += sizes.extract(kept.front()).mapped();
      std::free(kept.front());
    }
    void* data = nullptr;
    TORCH_CHECK(posix_memalign(&data, kLargeAlignment, bytes) == 0, "not enough memory for ", bytes, " bytes");
    sizes[data] = bytes;
    return data;
  }

  static void release(void* data) {
    if (data != nullptr && reinterpret_cast<uintptr_t>(data) % kLargeAlignment == 0) {
      auto& self = instance();
      const std::lock_guard<std::mutex> lock(self.mutex);
      if (self.sizes.count(data) > 0) {
        return self.kept.push_back(data);
      }
    }
    free_aligned(data);
  }

  std::mutex mutex;
  // The sizes of all large blocks, whether in use or kept.
  std::map<void*, size_t> sizes;
  std::deque<void*> kept;
};

}  // namespace

extern "C" void epochflow_install_allocator() noexcept {
  static std::once_flag installed;
  std::call_once(installed, [] { c10::SetCPUAllocator(&KeepingAllocator::instance()); });
}

extern "C" void epochflow_keep_large_blocks() noexcept { keeps_blocks = true; }

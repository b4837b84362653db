// What the simulated backend and the simulated NCCL agree on.
//
// A device address is a host address with the device's index, plus one, in bits 48 to 55. No
// process maps such an address, so host code that reads it crashes, as it would with a GPU.
// Native stream handles carry the same tag.
#pragma once

#include <cstdint>

// The calling thread's current device, from libtorch_cuda.so.
extern "C" __attribute__((visibility("default"))) int simulated_gpu_current_device();

namespace simulated {

constexpr int MAX_DEVICES = 64;
constexpr int TAG_SHIFT = 48;

inline void* on_device(const void* host, int device) {
  if (!host) return nullptr;
  return reinterpret_cast<void*>(uintptr_t(host) | uintptr_t(device + 1) << TAG_SHIFT);
}

inline void* on_host(const void* address) {
  return reinterpret_cast<void*>(uintptr_t(address) & ((uintptr_t(1) << TAG_SHIFT) - 1));
}

// Returns -1 for host memory.
inline int device_of(const void* address) { return int(uintptr_t(address) >> TAG_SHIFT) - 1; }

}  // namespace simulated

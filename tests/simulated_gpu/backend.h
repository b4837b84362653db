// What the parts of the simulated libtorch_cuda.so use of each other.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "address.h"

namespace simulated {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;

// devices.cpp
struct Counts {
  std::atomic<long> host_waits{0}, pinned_copies{0}, operators{0}, tf32_products{0};
  std::atomic<long> transferred_bytes{0}, device_bytes{0}, peak_device_bytes{0};
};
extern Counts counts;
DeviceIndex device_count();
// The device that `index` names, where -1 is the current one. Throws if there is no such device.
Device cuda(DeviceIndex index = -1);
bool on_default_stream(Device device);
// As in CUDA, an assert in a kernel returns nothing, and makes all later work fail.
void trigger_assert();
void check_health();

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
// Makes a host storage's memory the memory of `device`, with no copy.
c10::DataPtr adopt(c10::Storage host, Device device);
void grow(const c10::Storage& storage, size_t bytes);

// hooks.cpp
// A CPU generator for one operator, which advances `given` or else the device's default generator.
at::Generator draw_generator(const std::optional<at::Generator>& given, Device device);

// Lets CPU kernels work on device memory for the length of one operator. Nothing is copied, so
// overlap checks, strides and writes that a schema does not declare (batch norm's running
// statistics) all behave as on the CPU.
class Twins {
 public:
  // A CPU tensor over the same memory. Other tensors than CUDA ones pass through.
  Tensor host(const Tensor& tensor);
  // Carries over to the device tensors what the kernel did to their twins' shapes and storages.
  void write_back();
  // The device tensor that stands for a kernel's result.
  Tensor result(const Tensor& tensor, Device device);

 private:
  template <class T>
  struct Pair {
    T device, host;
  };
  c10::Storage host_storage(const c10::Storage& storage);
  c10::Storage device_storage(const c10::Storage& storage, Device device);

  std::vector<Pair<Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
  // A CPU kernel's inner calls belong to one CUDA kernel: they are neither cast nor recorded.
  c10::impl::ExcludeDispatchKeyGuard plain_{c10::autocast_dispatch_keyset |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace simulated

// Device memory, pinned memory, and the CPU twins of device tensors.
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "backend.h"

namespace simulated {
namespace {

// All ones is a NaN in every floating type, so a read of unwritten memory spoils the result.
c10::Storage fresh_memory(size_t bytes) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
  if (bytes) std::memset(storage.mutable_data(), 0xff, bytes);
  return storage;
}

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return adopt(fresh_memory(bytes), cuda()); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(on_host(to), on_host(from), bytes);
  }
};

struct PinnedMemory final : c10::Allocator {
  std::mutex mutex;
  // Falling order makes `lower_bound` find the block that may hold an address.
  std::map<uintptr_t, c10::Storage, std::greater<>> blocks;

  // It is never destroyed, since other threads may free tensors while the process exits.
  static PinnedMemory& get() {
    static auto* memory = new PinnedMemory;
    return *memory;
  }
  static void release(void* address) {
    std::lock_guard lock(get().mutex);
    get().blocks.erase(uintptr_t(address));
  }
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, c10::kCPU};
    c10::Storage block = fresh_memory(bytes);
    void* address = block.mutable_data();
    std::lock_guard lock(mutex);
    blocks.emplace(uintptr_t(address), std::move(block));
    return {address, address, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

REGISTER_ALLOCATOR(c10::kCUDA, device_allocator())

void copy_geometry(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

Tensor tensor_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  TORCH_CHECK(model.layout() == c10::kStrided && !model.is_nested() && !model.is_quantized(),
              "the simulated GPU holds only dense tensors");
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                           c10::DispatchKeySet(key), model.dtype());
  copy_geometry(model, tensor);
  if (model.is_conj()) tensor._set_conj(true);
  if (model.is_neg()) tensor._set_neg(true);
  return tensor;
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* memory = new DeviceMemory;
  return memory;
}

c10::Allocator* pinned_allocator() { return &PinnedMemory::get(); }

bool is_pinned(const void* address) {
  PinnedMemory& memory = PinnedMemory::get();
  std::lock_guard lock(memory.mutex);
  auto block = memory.blocks.lower_bound(uintptr_t(address));
  return block != memory.blocks.end() && uintptr_t(address) < block->first + block->second.nbytes();
}

c10::DataPtr adopt(c10::Storage host, Device device) {
  void* address = on_device(host.data(), device.index());
  long now = counts.device_bytes += host.nbytes(), peak = counts.peak_device_bytes;
  while (now > peak && !counts.peak_device_bytes.compare_exchange_weak(peak, now)) {
  }
  const auto release = [](void* owner) {
    std::unique_ptr<c10::Storage> storage(static_cast<c10::Storage*>(owner));
    counts.device_bytes -= storage->nbytes();
  };
  return {address, new c10::Storage(std::move(host)), release, device};
}

void grow(const c10::Storage& storage, size_t bytes) {
  if (bytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::Storage larger = fresh_memory(bytes);
  if (storage.data()) std::memcpy(larger.mutable_data(), on_host(storage.data()), storage.nbytes());
  storage.set_data_ptr_noswap(adopt(std::move(larger), storage.device()));
  storage.set_nbytes(bytes);
}

c10::Storage Twins::host_storage(const c10::Storage& storage) {
  for (auto& pair : storages_)
    if (pair.device.is_alias_of(storage)) return pair.host;
  // `from_blob` can label any address as a device's.
  TORCH_CHECK(!storage.data() || device_of(storage.data()) == storage.device().index(),
              "CUDA error: an illegal memory access was encountered (a tensor on ",
              storage.device(), " points to memory that is not that device's)");
  c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(),
                    c10::DataPtr(on_host(storage.data()), c10::kCPU), c10::GetCPUAllocator(),
                    storage.resizable());
  storages_.push_back({storage, host});
  return host;
}

c10::Storage Twins::device_storage(const c10::Storage& storage, Device device) {
  for (auto& pair : storages_)
    if (pair.host.is_alias_of(storage)) return pair.device;
  c10::Storage adopted(c10::Storage::use_byte_size_t(), storage.nbytes(), adopt(storage, device),
                       device_allocator(), true);
  storages_.push_back({adopted, storage});
  return adopted;
}

Tensor Twins::host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  for (auto& pair : tensors_)
    if (pair.device.is_same(tensor)) return pair.host;
  Tensor twin = tensor_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
  tensors_.push_back({tensor, twin});
  return twin;
}

void Twins::write_back() {
  // Other threads may be reading the inputs, so only what changed is written.
  for (auto& [device, host] : storages_) {
    if (host.data() == on_host(device.data())) continue;
    device.set_data_ptr_noswap(adopt(host, device.device()));
    device.set_nbytes(host.nbytes());
  }
  for (auto& [device, host] : tensors_) {
    c10::Storage storage = device_storage(host.storage(), device.device());
    if (!storage.is_alias_of(device.storage()))
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
        host.storage_offset() != device.storage_offset())
      copy_geometry(host, device);
  }
}

Tensor Twins::result(const Tensor& tensor, Device device) {
  if (!tensor.defined()) return tensor;
  for (auto& pair : tensors_)
    if (pair.host.is_same(tensor)) return pair.device;
  TORCH_CHECK(tensor.has_storage(), "the simulated GPU holds only dense tensors");
  return tensor_like(tensor, device_storage(tensor.storage(), device), c10::DispatchKey::CUDA);
}

}  // namespace simulated

// The operators that cannot simply run on CPU twins: factories, views, resizing and copies.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "backend.h"

namespace simulated {
namespace {

using c10::IntArrayRef;
using std::optional;

constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

Device factory_device(optional<Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return cuda(device ? device->index() : -1);
}

Tensor empty(IntArrayRef size, optional<c10::ScalarType> type, optional<c10::Layout>,
             optional<Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(factory_device(device, pinned));
  return at::detail::empty_generic(size, device_allocator(), CUDA_KEYS, c10::dtype_or_default(type),
                                   format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> type,
                     optional<c10::Layout>, optional<Device> device, optional<bool> pinned) {
  c10::DeviceGuard guard(factory_device(device, pinned));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), CUDA_KEYS,
                                           c10::dtype_or_default(type));
}

Tensor zero_tensor(IntArrayRef size, optional<c10::ScalarType> type, optional<c10::Layout> layout,
                   optional<Device> device, optional<bool> pinned) {
  return empty(size, type, layout, device, pinned, {}).zero_();
}

// For CPU kernels that never touch the data, and so can take device tensors as they are.
void metadata_only(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Makes room first, since the CPU's kernels would move the data by reading it on the host.
void reserve(const c10::Storage& storage, const Tensor& self, int64_t offset, IntArrayRef size,
             IntArrayRef stride) {
  at::detail::check_size_nonnegative(size);
  if (c10::multiply_integers(size) == 0) return;
  grow(storage, stride.empty()
                    ? at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset)
                    : at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset));
}

void resize(const c10::OperatorHandle& op, c10::Stack* stack) {
  auto args = torch::jit::last(*stack, 3);
  const Tensor& self = args[0].toTensor();
  IntArrayRef before = self.sizes();
  auto size = args[1].toIntVector();
  if (before != IntArrayRef(size)) reserve(self.storage(), self, self.storage_offset(), size, {});
  metadata_only(op, stack);
}

void set_storage(const c10::OperatorHandle& op, c10::Stack* stack) {
  auto args = torch::jit::last(*stack, 5);
  const Tensor& self = args[0].toTensor();
  // The CPU's kernel refuses a storage of another device.
  if (args[1].toStorage().device() == self.device())
    reserve(args[1].toStorage(), self, args[2].toInt(), args[3].toIntVector(),
            args[4].toIntVector());
  metadata_only(op, stack);
}

Tensor& set_nothing(Tensor& self) {
  return self.set_(empty({0}, self.scalar_type(), {}, self.device(), {}, {}));
}

void count_transfer(const Tensor& to, const Tensor& from, bool non_blocking) {
  counts.transferred_bytes += to.nbytes();
  // Pinning is lost where CUDA stages the host's side in a pageable tensor: to gather strided
  // data, and to convert the type in a blocking copy.
  const Tensor& host = to.is_cuda() ? from : to;
  bool direct = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                ((to.is_contiguous() && from.is_contiguous()) ||
                 (to.strides() == from.strides() && to.is_non_overlapping_and_dense()));
  bool pinned = is_pinned(host.storage().data()) &&
                (direct || (non_blocking && host.is_contiguous() && to.sizes() == from.sizes()));
  if (to.is_cuda()) {
    counts.host_waits += !non_blocking;
    counts.pinned_copies += pinned && !on_default_stream(to.device());
  } else {
    counts.host_waits += !(non_blocking && pinned);
  }
}

Tensor& copy(Tensor& self, const Tensor& from, bool non_blocking) {
  if (from._is_zerotensor()) return self.zero_();
  check_health();
  ++counts.operators;
  Twins twins;
  twins.host(self).copy_(twins.host(from));
  if (self.is_cuda() != from.is_cuda() && self.numel()) count_transfer(self, from, non_blocking);
  return self;
}

void record_stream(Tensor& self, c10::Stream stream) {
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, optional<bool> train) {
  ++counts.operators;
  if (!train.value_or(true)) p = 0;
  Twins twins;
  Tensor host = twins.host(input), mask = at::empty_like(host, c10::kBool);
  if (p == 0)
    mask.fill_(true);
  else
    mask.bernoulli_(1 - p, draw_generator({}, input.device()));
  Tensor output = host.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p));
  return {twins.result(output, input.device()), twins.result(mask, input.device())};
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  using torch::CppFunction;
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", zero_tensor);
  library.impl("resize_", CppFunction::makeFromBoxedFunction<resize>());
  library.impl("set_.source_Storage_storage_offset",
               CppFunction::makeFromBoxedFunction<set_storage>());
  library.impl("set_", set_nothing);
  library.impl("copy_", copy);
  library.impl("record_stream", record_stream);
  library.impl("native_dropout", native_dropout);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "set_.source_Storage", "set_.source_Tensor",
                           "is_set_to"})
    library.impl(name, CppFunction::makeFromBoxedFunction<metadata_only>());
}

}  // namespace
}  // namespace simulated

// Tells Rust where the tensors of each call of libtorch lie, before the call reads them.
//
// It borrows the dispatch key TESTING_ONLY_GenericMode, which has no kernels in the wheel and lies above all that we use.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

namespace {

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

using BeforeRead = void (*)(const void* address);

BeforeRead before_read = nullptr;

void announce(const c10::IValue& value) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) {
      announce(item);
    }
  } else if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) {
      return;
    }
    if (const auto* start = static_cast<const char*>(tensor.storage().data())) {
      before_read(start + tensor.storage_offset() * tensor.itemsize());
    }
  }
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  // What the operator calls in turn can read only these arguments.
  const c10::impl::ExcludeDispatchKeyGuard nested(kKey);
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    announce(argument);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

extern "C" {

void epochflow_install_read_hook(BeforeRead hook) noexcept {
  static std::once_flag installed;
  std::call_once(installed, [hook] {
    before_read = hook;
    // The library is never destroyed, since that would take its kernel away.
    auto* all = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    all->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  });
}

void epochflow_announce_reads(bool is_wanted) noexcept { c10::impl::tls_set_dispatch_key_included(kKey, is_wanted); }
}

// What tch does not bind. Each function is declared and wrapped in a Rust file beside this one.
// It reaches CUDA only through c10's device interface, so it builds without CUDA's headers.

#include <ATen/Context.h>
#include <ATen/TensorIterator.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <c10/core/AutogradState.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>

#include <mutex>
#include <set>

#include "attempt.h"

namespace {

using torch::autograd::variable_list;

// Fills one slot per input with a new tensor or null. False means that it failed.
using Backward = bool (*)(void* closure, const at::Tensor* gradient, at::Tensor** slots);
using Release = void (*)(void* closure);

struct RustBackward final : torch::autograd::Node {
  RustBackward(void* closure, Backward backward, Release release, bool is_differentiable)
      : closure(closure, release), backward(backward), is_differentiable(is_differentiable) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(is_differentiable || !at::GradMode::is_enabled(),
                "Embedding, Lstm, Recompute, global sums and BatchNorm over the whole batch have no second derivative; "
                "use the layers of tch::nn for that, with --batch-norm local");
    TORCH_CHECK(closure, "a backward pass has freed what this layer had saved; give the first one keep_graph");
    variable_list results(num_outputs());
    if (!gradients[0].defined()) {
      gradients[0] = input_metadata(0).zeros_like();
    }
    std::vector<at::Tensor*> slots(results.size(), nullptr);
    TORCH_CHECK(backward(closure.get(), &gradients[0], slots.data()), "a backward function failed");
    for (size_t i = 0; i < slots.size(); ++i) {
      if (std::unique_ptr<at::Tensor> owned{slots[i]}) {
        results[i] = *owned;
      }
    }
    return results;
  }

  // A model that takes gradients within its forward pass, where this key is set, may go through a layer again.
  void release_variables() override {
    if (!c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::DeferredInit)) {
      closure.reset();
    }
  }

  std::unique_ptr<void, Release> closure;
  Backward backward;
  // Whether `backward` lets autograd record it, when a second derivative is wanted.
  bool is_differentiable;
};

// Lends a parameter's gradient as soon as it is whole. False means that it failed.
using Deliver = bool (*)(void* closure, size_t index, const at::Tensor* gradient);

struct RustHook final : torch::autograd::FunctionPreHook {
  RustHook(void* closure, size_t index, Deliver deliver) : closure(closure), index(index), deliver(deliver) {}

  variable_list operator()(const variable_list& gradients) override {
    if (gradients[0].defined()) {
      TORCH_CHECK(deliver(closure, index, &gradients[0]), "a gradient could not be passed on");
    }
    return gradients;
  }

  void* closure;
  size_t index;
  Deliver deliver;
};

// Python shows each warning once. C++ would repeat some in every pass, such as cuDNN's about an RNN's weights.
struct WarnOnce final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    const std::lock_guard<std::mutex> lock(mutex);
    if (seen.emplace(warning.source_location().file, warning.source_location().line).second) {
      c10::WarningHandler::process(warning);
    }
  }

  std::mutex mutex;
  std::set<std::pair<std::string, uint32_t>> seen;
};

c10::DeviceType type_of(bool cuda) { return cuda ? at::kCUDA : at::kCPU; }

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(at::kCUDA); }

}  // namespace

extern "C" {

// Takes ownership of `closure`, even when it fails.
bool epochflow_attach_backward(const at::Tensor* output, const at::Tensor* const* inputs, size_t count,
                               void* closure, Backward backward, Release release, bool is_differentiable) noexcept {
  try {
    std::shared_ptr<RustBackward> node(new RustBackward(closure, backward, release, is_differentiable),
                                       torch::autograd::deleteNode);
    variable_list variables;
    for (size_t i = 0; i < count; ++i) {
      variables.push_back(*inputs[i]);
    }
    if (torch::autograd::compute_requires_grad(variables)) {
      node->set_next_edges(torch::autograd::collect_next_edges(variables));
      torch::autograd::set_history(*output, node);
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

bool epochflow_is_grad_enabled() noexcept { return at::GradMode::is_enabled(); }

// Gives `take` a new handle to each leaf that `output` depends on, but for the `excluded`.
void epochflow_leaves(const at::Tensor* output, const at::Tensor* const* excluded, size_t count, void* list,
                      void (*take)(void* list, at::Tensor* leaf)) noexcept {
  const auto root = torch::autograd::impl::gradient_edge(*output).function;
  std::set<torch::autograd::Node*> seen{nullptr};
  std::vector<torch::autograd::Node*> open{root.get()};
  while (!open.empty()) {
    auto* node = open.back();
    open.pop_back();
    if (!seen.insert(node).second) {
      continue;
    }
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (leaf && std::none_of(excluded, excluded + count, [&](auto* other) { return other->is_same(leaf->variable); })) {
      take(list, new at::Tensor(leaf->variable));
    }
    for (const auto& edge : node->next_edges()) {
      open.push_back(edge.function.get());
    }
  }
}

// The hook stays until `epochflow_unhook`.
void epochflow_hook(const at::Tensor* parameter, void* closure, size_t index, Deliver deliver) noexcept {
  torch::autograd::impl::add_hook(*parameter, std::make_unique<RustHook>(closure, index, deliver));
}

void epochflow_unhook(const at::Tensor* parameter) noexcept { torch::autograd::impl::clear_hooks(*parameter); }

// Sets this thread's autocast to a `ScalarType`, or off with -1. Returns what it was.
int epochflow_swap_autocast(bool cuda, int type) noexcept {
  const auto device = type_of(cuda);
  const int before =
      at::autocast::is_autocast_enabled(device) ? static_cast<int>(at::autocast::get_autocast_dtype(device)) : -1;
  // The cache of cast weights would outlive the update.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_enabled(device, type >= 0);
  if (type >= 0) {
    at::autocast::set_autocast_dtype(device, static_cast<at::ScalarType>(type));
  }
  return before;
}

bool epochflow_autocasts(bool cuda) noexcept { return at::autocast::is_autocast_enabled(type_of(cuda)); }

// Selects a GPU for this thread. Backward passes then run on this thread, as they do on the CPU.
const char* epochflow_use_gpu(int index) noexcept {
  return attempt([&] {
    at::globalContext().lazyInitDevice(at::kCUDA);
    cuda().setDevice(c10::Device(at::kCUDA, index));
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  });
}

const char* epochflow_seed_gpu(int index, uint64_t seed) noexcept {
  return attempt([&] {
    for (const auto device : {c10::Device(at::kCPU), c10::Device(at::kCUDA, index)}) {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::lock_guard<std::mutex> lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  });
}

// Writes the setting only to change it, since the threads that run products read it without a lock.
const char* epochflow_use_tf32(bool is_wanted) noexcept {
  static std::mutex mutex;
  static bool is_ours = false;
  return attempt([&] {
    const std::lock_guard<std::mutex> lock(mutex);
    if (is_wanted ? !at::globalContext().allowTF32CuBLAS() : is_ours) {
      at::globalContext().setAllowTF32CuBLAS(is_wanted);
      is_ours = is_wanted;
    }
  });
}

void epochflow_warn_once() noexcept {
  // It is never destroyed, since threads may outlive static objects.
  static auto* handler = new WarnOnce;
  c10::WarningUtils::set_warning_handler(handler);
}

// Returns a stream beside this thread's current one, and its `cudaStream_t`.
const char* epochflow_new_stream(int index, c10::Stream** stream, void** handle) noexcept {
  return attempt([&] {
    const auto pooled = cuda().getStreamFromGlobalPool(c10::Device(at::kCUDA, index), /*isHighPriority=*/true);
    *handle = pooled.native_handle();
    *stream = new c10::Stream(pooled);
  });
}

void epochflow_free_stream(c10::Stream* stream) noexcept { delete stream; }

// Makes `side` wait for the current stream's work so far. The host does not wait.
const char* epochflow_follow(const c10::Stream* side) noexcept {
  return attempt([&] {
    c10::Event event(at::kCUDA);
    event.record(cuda().getStream(side->device()));
    event.block(*side);
  });
}

const char* epochflow_wait_for(const c10::Stream* side) noexcept {
  return attempt([&] { side->synchronize(); });
}

// Copies pinned memory on `side`, and waits for that. The copy is for the current stream to use.
const char* epochflow_copy_on(const c10::Stream* side, const at::Tensor* pinned, at::Tensor** copy) noexcept {
  return attempt([&] {
    const auto current = cuda().getStream(side->device());
    const c10::StreamGuard guard(*side);
    const auto copied = pinned->to(side->device(), pinned->scalar_type(), /*non_blocking=*/true);
    cuda().recordDataPtrOnStream(copied.storage().data_ptr(), current);
    side->synchronize();
    *copy = new at::Tensor(copied);
  });
}

// An iterator runs on libtorch's own threads without this file being built for OpenMP.
void epochflow_parallel_for(int64_t count, const void* closure,
                            void (*task)(const void*, int64_t)) noexcept {
  const auto indices = at::arange(count, at::kLong);
  auto iterator = at::TensorIteratorConfig().add_const_input(indices).build();
  iterator.for_each(
      [=](char** data, const int64_t* strides, int64_t length) {
        for (int64_t i = 0; i < length; ++i) {
          task(closure, *reinterpret_cast<const int64_t*>(data[0] + i * strides[0]));
        }
      },
      /*grain_size=*/1);
}

// `saved` holds the input, weight, mean and variance. `results` gets three new tensors.
const char* epochflow_batch_norm_backward(const at::Tensor* gradient, const at::Tensor* const* saved,
                                          double epsilon, at::Tensor** results) noexcept {
  return attempt([&] {
    // CUDA's kernel wants the batch's statistics to be tensors, even where it does not use them.
    const auto unused = saved[1]->new_empty({0});
    auto [input, weight, bias] =
        at::native_batch_norm_backward(*gradient, *saved[0], *saved[1], *saved[2], *saved[3], unused, unused,
                                       /*train=*/false, epsilon, {true, true, true});
    results[0] = new at::Tensor(input);
    results[1] = new at::Tensor(weight);
    results[2] = new at::Tensor(bias);
  });
}

// Points the storage of `tensor`, and so every view of it, at the memory of `target`.
bool epochflow_move_storage(const at::Tensor* tensor, const at::Tensor* target) noexcept {
  if (tensor->device() != target->device() || !tensor->is_contiguous() ||
      tensor->storage().nbytes() != target->nbytes()) {
    return false;
  }
  const auto release = [](void* owner) { delete static_cast<at::Tensor*>(owner); };
  auto* storage = tensor->storage().unsafeGetStorageImpl();
  storage->set_data_ptr_noswap({target->data_ptr(), new at::Tensor(*target), release, target->device()});
  storage->set_resizable(false);
  return true;
}

// `visit` gets each buffer's name, and a new tensor that shares its memory.
void epochflow_script_buffers(const torch::jit::Module* module, void* closure,
                              void (*visit)(void*, const char*, at::Tensor*)) noexcept {
  for (const auto& buffer : module->named_buffers()) {
    visit(closure, buffer.name.c_str(), new at::Tensor(buffer.value));
  }
}

// Finds whether a module that never reads `training`, as a trace does not, has dropout or BatchNorm that is
// fixed to training or to evaluation. `modes` gets the two answers in that order.
const char* epochflow_script_fixed_modes(const torch::jit::Module* module, bool* modes) noexcept {
  return attempt([&] {
    for (const auto& method : module->get_methods()) {
      auto graph = method.graph()->copy();
      torch::jit::Inline(*graph);
      torch::jit::DepthFirstGraphNodeIterator nodes(graph);
      while (const auto* node = nodes.next()) {
        if (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") {
          modes[0] = modes[1] = false;
          return;
        }
        const auto* schema = node->maybeSchema();
        const auto constant = [&](const char* name) {
          const auto index = schema ? schema->argumentIndexWithName(name) : std::nullopt;
          return index ? torch::jit::toIValue(node->input(*index)) : std::nullopt;
        };
        const auto is_above_zero = [&](const char* name) {
          const auto value = constant(name);
          return value && value->isDouble() && value->toDouble() > 0;
        };
        const auto train = constant("train");
        if (train && train->isBool() && (is_above_zero("p") || is_above_zero("dropout"))) {
          modes[train->toBool() ? 0 : 1] = true;
        }
        modes[0] |= is_above_zero("dropout_p");
        if (node->kind() == c10::aten::batch_norm && !node->input(3)->mustBeNone()) {
          if (const auto training = constant("training")) {
            modes[training->toBool() ? 0 : 1] = true;
          }
        }
      }
    }
  });
}

// Rust's rules forbid this mode on a thread that runs Rust. `flush_denormals` in shim.rs records why we use it.
void epochflow_flush_denormals() noexcept { at::Context::setFlushDenormal(true); }

const void* epochflow_identity(const at::Tensor* tensor) noexcept { return tensor->unsafeGetTensorImpl(); }

int64_t epochflow_version(const at::Tensor* tensor) noexcept {
  return tensor->is_inference() ? 0 : tensor->_version();
}
}

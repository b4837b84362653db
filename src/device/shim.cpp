// What tch does not bind. Each function is declared and wrapped in shim.rs or autograd.rs.

#include <ATen/Context.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/jit/api/module.h>

namespace {

using torch::autograd::variable_list;

// Fills one slot per input with a new tensor or null. False means that it failed.
using Backward = bool (*)(void* closure, const at::Tensor* gradient, at::Tensor** slots);
using Release = void (*)(void* closure);

struct RustBackward final : torch::autograd::Node {
  RustBackward(void* closure, Backward backward, Release release)
      : closure(closure, release), backward(backward) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "epochflow's layers have no second derivative; use those of tch::nn for that");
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

  std::unique_ptr<void, Release> closure;
  Backward backward;
};

}  // namespace

extern "C" {

// Takes ownership of `closure`, even when it fails.
bool epochflow_attach_backward(const at::Tensor* output, const at::Tensor* const* inputs, size_t count,
                               void* closure, Backward backward, Release release) noexcept {
  try {
    std::shared_ptr<RustBackward> node(new RustBackward(closure, backward, release),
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
bool epochflow_batch_norm_backward(const at::Tensor* gradient, const at::Tensor* const* saved,
                                   double epsilon, at::Tensor** results) noexcept {
  try {
    auto [input, weight, bias] =
        at::native_batch_norm_backward(*gradient, *saved[0], *saved[1], *saved[2], *saved[3], {}, {},
                                       /*train=*/false, epsilon, {true, true, true});
    results[0] = new at::Tensor(input);
    results[1] = new at::Tensor(weight);
    results[2] = new at::Tensor(bias);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Points the storage of `tensor`, and so every view of it, at the memory of `target`.
bool epochflow_move_storage(const at::Tensor* tensor, const at::Tensor* target) noexcept {
  if (!tensor->is_cpu() || !tensor->is_contiguous() || tensor->storage().nbytes() != target->nbytes()) {
    return false;
  }
  const auto release = [](void* owner) { delete static_cast<at::Tensor*>(owner); };
  auto* storage = tensor->storage().unsafeGetStorageImpl();
  storage->set_data_ptr_noswap({target->data_ptr(), new at::Tensor(*target), release, at::kCPU});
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

void epochflow_flush_denormals() noexcept { at::Context::setFlushDenormal(true); }

int64_t epochflow_version(const at::Tensor* tensor) noexcept {
  return tensor->is_inference() ? 0 : tensor->_version();
}
}

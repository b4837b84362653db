// Every other operator: check the devices as CUDA does, then run the CPU's kernel on twins.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

#include "backend.h"

namespace simulated {
namespace {

using c10::IValue;
using Arguments = c10::ArrayRef<IValue>;

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// `isOptionalTensorList` compares types by address, and so misses the lists TorchScript makes.
bool is_index_list(const IValue& value) {
  if (!value.isList()) return false;
  auto optional = value.toList().elementType()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::TensorType;
}

// Replaces each defined tensor in `value`. A list is rebuilt, since the caller may share it.
void map_tensors(IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || is_index_list(value)) {
    c10::impl::GenericList changed(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      map_tensors(item, change);
      changed.push_back(std::move(item));
    }
    value = std::move(changed);
  }
}

// Masks become positions, whose number the host must learn, and CPU indices are sent over.
int index_waits(const IValue& indices) {
  int waits = 0;
  for (const IValue& item : indices.toListRef()) {
    if (!item.isTensor() || !item.toTensor().defined()) continue;
    const Tensor& index = item.toTensor();
    waits += index.is_cpu() || index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
  }
  return waits;
}

// How often CUDA's kernel for an operator makes the host wait; null if it never does.
using Waits = int (*)(Arguments);
Waits waits_of(std::string_view name, std::string_view overload) {
  if (among(name, {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique",
                   "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}))
    return [](Arguments) { return 1; };
  if (name == "repeat_interleave") return [](Arguments args) { return int(args[1].isNone()); };
  if (name == "index") return [](Arguments args) { return index_waits(args[1]); };
  if (name == "_index_put_impl_")
    return [](Arguments args) {
      // One host value stored under one device mask becomes `masked_fill_`.
      const Tensor& value = args[2].toTensor();
      auto indices = args[1].toListRef();
      bool fills = !args[3].toBool() && value.is_cpu() && indices.size() == 1 &&
                   indices[0].isTensor() && indices[0].toTensor().is_cuda();
      return fills ? 0 : index_waits(args[1]);
    };
  // Unless `unsafe`, it reads the least of the lengths and compares their sum.
  if (name == "segment_reduce")
    return [](Arguments args) {
      return args[2].isTensor() && args[2].toTensor().defined() && !args[6].toBool() ? 2 : 0;
    };
  // These read their value with `item`.
  if (among(name, {"masked_fill_", "index_fill_"}) && among(overload, {"Tensor", "int_Tensor"}))
    return [](Arguments args) { return int(args.back().toTensor().is_cuda()); };
  return nullptr;
}

class OnHost final : public c10::OperatorKernel {
 public:
  OnHost(std::string_view name, std::string_view overload)
      : waits_(waits_of(name, overload)),
        product_(among(name, {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})),
        softmax_(among(name, {"_softmax", "_log_softmax"})),
        softmax_backward_(among(name, {"_softmax_backward_data", "_log_softmax_backward_data"})) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    size_t count = schema.arguments().size(), first = stack->size() - count;
    IValue* args = stack->data() + first;
    Device device = common_device(schema, args);
    // Its saved mean and deviation may be empty, but unlike the CPU's kernel not absent.
    TORCH_CHECK(schema.name() != "aten::native_batch_norm_backward" ||
                    (args[5].isTensor() && args[5].toTensor().defined()),
                "save_mean should always be defined");
    check_health();
    ++counts.operators;
    counts.tf32_products += product_ && at::globalContext().allowTF32CuBLAS();
    if (waits_) counts.host_waits += waits_(Arguments(args, count));

    Twins twins;
    for (size_t i = 0; i < count; ++i) {
      if (args[i].isDevice())
        args[i] = Device(c10::kCPU);
      else if (is_generator(schema.arguments()[i]))
        args[i] = draw_generator(args[i].toOptional<at::Generator>(), device);
      else
        map_tensors(args[i], [&](const Tensor& tensor) { return twins.host(tensor); });
    }
    if (schema.name() == "aten::nll_loss_forward") assert_classes(args);
    std::optional<c10::ScalarType> narrow = widen(schema, args);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    twins.write_back();
    for (size_t i = first; i < stack->size(); ++i)
      map_tensors((*stack)[i], [&](const Tensor& tensor) {
        return twins.result(narrow ? tensor.to(*narrow) : tensor, device);
      });
  }

 private:
  // The CPU's kernel would throw at once.
  static void assert_classes(IValue* args) {
    Tensor classes = args[1].toTensor(), clamped = classes.clamp(0, args[0].toTensor().size(-1) - 1);
    if (classes.ne(clamped).logical_and(classes.ne(args[4].toInt())).any().item<bool>()) {
      trigger_assert();
      args[1] = clamped;
    }
  }

  static bool is_generator(const c10::Argument& argument) {
    auto* optional = argument.type()->castRaw<c10::OptionalType>();
    return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
  }

  static Device common_device(const c10::FunctionSchema& schema, const IValue* args) {
    std::optional<Device> common;
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      auto meet = [&](Device device) {
        if (!common) common = device;
        TORCH_CHECK(device == *common,
                    "Expected all tensors to be on the same device, but found at least two devices, ",
                    *common, " and ", device, "! (when checking argument ", argument.name(), " of ",
                    schema.name(), ")");
      };
      bool written = argument.alias_info() && argument.alias_info()->isWrite();
      bool indices = is_index_list(args[i]);
      auto check = [&](const IValue& value) {
        if (!value.isTensor() || !value.toTensor().defined()) return;
        const Tensor& tensor = value.toTensor();
        if (!tensor.is_cpu() || written || (tensor.dim() > 0 && !indices)) meet(tensor.device());
      };
      if (args[i].isDevice()) meet(cuda(args[i].toDevice().index()));
      if (!args[i].isList())
        check(args[i]);
      else
        for (const IValue& item : args[i].toListRef()) check(item);
    }
    // With no device argument left, a CUDA generator is what chose this kernel.
    TORCH_CHECK(common && common->is_cuda(), "Expected a 'cpu' device type for generator but found ",
                "'cuda' (in ", schema.name(), ")");
    return *common;
  }

  // Moves to f32 the 16-bit work that the CPU refuses or does slowly, and that CUDA accumulates
  // in f32 too. Returns the type that the results must go back to.
  std::optional<c10::ScalarType> widen(const c10::FunctionSchema& schema, IValue* args) const {
    if (!product_ && !softmax_ && !softmax_backward_) return {};
    c10::ScalarType type = args[0].toTensor().scalar_type();
    TORCH_CHECK(!product_ || !c10::isIntegralType(type, true), schema.name(),
                " is not implemented on CUDA for '", type, "'");
    if (softmax_ && args[2].toBool()) {
      args[0] = args[0].toTensor().to(c10::kFloat);
      args[2] = false;
    }
    if (schema.is_mutable()) return {};
    if (softmax_backward_ && type == c10::kFloat && args[3].toScalarType() == c10::kHalf) {
      args[3] = c10::kFloat;
      return c10::kHalf;
    }
    if (!product_ || (type != c10::kHalf && type != c10::kBFloat16)) return {};
    for (size_t i = 0; i < schema.arguments().size(); ++i)
      map_tensors(args[i], [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.scalar_type() == type, schema.name(), " expected tensors of the same dtype",
                    ", but got ", type, " and ", tensor.scalar_type());
        return tensor.to(c10::kFloat);
      });
    return type;
  }

  Waits waits_;
  bool product_, softmax_, softmax_backward_;
};

// They are registered one by one: a backend fallback would lose to the composite kernels that structured
// operators also have. This must run after the other files' registrations, whose operators it skips.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    if (full.getNamespace() != "aten") continue;
    std::string_view name = std::string_view(full.name).substr(sizeof "aten::" - 1);
    auto op = dispatcher.findSchema(full);
    if (!op || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    // Convolutions are composite, but would choose among kernels that only CUDA has.
    bool convolution = among(name, {"convolution", "_convolution", "convolution_backward"}) &&
                       full.overload_name.empty();
    if (convolution || op->hasKernelForDispatchKey(c10::DispatchKey::CPU))
      library.impl(c10::toString(full).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                    std::make_unique<OnHost>(name, full.overload_name)));
  }
}

}  // namespace
}  // namespace simulated

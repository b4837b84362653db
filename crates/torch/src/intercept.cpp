// Sees the calls of libtorch that a micro-batch makes: random operators get its generator, and BatchNorm goes to Rust.
//
// It borrows the dispatch key DeferredInit, which has no kernels in the wheel and lies above autograd and autocast.
// CustomRNGKeyId would not do: it lies below BackendSelect, and dropout then fails an internal assertion.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <mutex>

namespace {

constexpr auto kKey = c10::DispatchKey::DeferredInit;

// `tensors` has the input, weight, bias, running mean and running variance, or null for those that are absent.
// It returns null or an error's text. It leaves `output` null to have libtorch do the work.
using BatchNorm = const char* (*)(const at::Tensor* const* tensors, double momentum, double epsilon,
                                  at::Tensor** output);

uint64_t split_mix(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

struct Scope {
  uint64_t state;
  BatchNorm batch_norm;
  std::optional<at::Generator> cpu_generator = std::nullopt;
  bool has_drawn = false;
  bool is_in_gpu_draw = false;
  bool is_in_instance_norm = false;

  uint64_t next() { return split_mix(state); }

  // The whole state is set, since the twister takes only 32 bits of a seed, and long runs would repeat streams.
  const at::Generator& generator() {
    if (!cpu_generator) {
      at::mt19937 engine;
      auto data = engine.data();
      for (auto& word : data.state_) {
        word = static_cast<uint32_t>(next());
      }
      engine.set_data(data);
      cpu_generator = at::detail::createCPUGenerator();
      cpu_generator->get<at::CPUGeneratorImpl>()->set_engine(engine);
    }
    return *cpu_generator;
  }
};

// It is optional because TorchScript's forks inherit the dispatch key on other threads.
thread_local std::optional<Scope> scope;

std::mutex& gpu_mutex(int index) {
  // They are never destroyed, since threads may outlive static objects.
  static auto* all = new std::mutex[256];
  return all[static_cast<uint8_t>(index)];
}

void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

// Calls the operator with `flag` set.
void pass_on_with(bool& flag, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto restore = c10::make_scope_exit([&flag, before = std::exchange(flag, true)] { flag = before; });
  pass_on(op, keys, stack);
}

bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// A device that is asked for comes before that of a tensor, as in `rand_like`.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device(c10::kCPU);
  for (const auto& argument : arguments) {
    if (argument.isDevice()) {
      return argument.toDevice();
    }
    if (argument.isTensor() && argument.toTensor().defined() && argument.toTensor().is_cuda()) {
      device = argument.toTensor().device();
    }
  }
  return device;
}

// CUDA's dropout, attention and RNNs take no generator, so threads take turns to seed the device's own.
void draw_on_gpu(c10::Device device, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> turn(gpu_mutex(generator.device().index()));
  {
    const std::lock_guard<std::mutex> lock(generator.mutex());
    generator.set_current_seed(scope->next());
  }
  pass_on_with(scope->is_in_gpu_draw, op, keys, stack);
  scope->has_drawn |= generator.get_offset() != 0;
}

void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (!scope) {
    return pass_on(op, keys, stack);
  }
  const auto& declared = op.schema().arguments();
  auto* arguments = stack->data() + stack->size() - declared.size();
  const auto device = device_of(c10::ArrayRef<c10::IValue>(arguments, declared.size()));
  if (device.is_cuda() && !scope->is_in_gpu_draw) {
    return draw_on_gpu(device, op, keys, stack);
  }
  for (size_t i = 0; device.is_cpu() && i < declared.size(); ++i) {
    if (arguments[i].isNone() && is_generator(declared[i])) {
      arguments[i] = scope->generator();
      scope->has_drawn = true;
    }
  }
  pass_on(op, keys, stack);
}

// Every dropout on the CPU makes its mask here. libtorch's kernel takes two turns of the twister for each element,
// which is 6% of a transformer's step.
void bernoulli(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto* arguments = stack->data() + stack->size() - 3;
  const auto& mask = arguments[0].toTensor();
  const double probability = arguments[1].toDouble();
  const bool is_plain = mask.is_cpu() && mask.layout() == c10::kStrided && mask.scalar_type() == c10::kFloat &&
                        mask.is_non_overlapping_and_dense() && !mask.requires_grad() && !mask.is_neg() &&
                        !mask._is_zerotensor() && !mask.is_inference();
  if (!scope || !is_plain || !arguments[2].isNone() || !(probability >= 0 && probability <= 1)) {
    return draw(op, keys, stack);
  }
  const auto threshold = static_cast<uint64_t>(probability * 0x1p32);
  uint64_t state = scope->next();
  float* values = mask.mutable_data_ptr<float>();
  for (int64_t i = 0, count = mask.numel(); i < count; i += 2) {
    const uint64_t bits = split_mix(state);
    values[i] = (bits >> 32) < threshold;
    values[std::min(i + 1, count - 1)] = (bits & 0xFFFFFFFF) < threshold;
  }
  mask.unsafeGetTensorImpl()->bump_version();
  scope->has_drawn = true;
  stack->resize(stack->size() - 2);
}

void batch_norm(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  constexpr size_t kArguments = 9;
  const auto* arguments = stack->data() + stack->size() - kArguments;
  if (!scope || scope->is_in_instance_norm || !arguments[5].toBool()) {
    return pass_on(op, keys, stack);
  }
  const at::Tensor* tensors[5] = {};
  for (size_t i = 0; i < std::size(tensors); ++i) {
    if (arguments[i].isTensor() && arguments[i].toTensor().defined()) {
      tensors[i] = &arguments[i].toTensor();
    }
  }
  TORCH_CHECK(tensors[0] != nullptr, "batch_norm got no input");
  at::Tensor* output = nullptr;
  const char* failure = scope->batch_norm(tensors, arguments[6].toDouble(), arguments[7].toDouble(), &output);
  TORCH_CHECK(failure == nullptr, failure);
  if (const std::unique_ptr<at::Tensor> owned{output}) {
    stack->resize(stack->size() - kArguments);
    stack->emplace_back(*owned);
  } else {
    pass_on(op, keys, stack);
  }
}

// It calls `batch_norm` with a channel for each row and channel, whose statistics must stay apart.
void instance_norm(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  scope ? pass_on_with(scope->is_in_instance_norm, op, keys, stack) : pass_on(op, keys, stack);
}

void register_kernels() {
  // The libraries are never destroyed, since that would take their kernels away.
  auto* all = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  all->fallback(torch::CppFunction::makeFallthrough());
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  aten->impl("batch_norm", torch::CppFunction::makeFromBoxedFunction<&batch_norm>());
  aten->impl("instance_norm", torch::CppFunction::makeFromBoxedFunction<&instance_norm>());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt;
    if (c10::toString(name) == "aten::bernoulli_.float") {
      aten->impl("bernoulli_.float", torch::CppFunction::makeFromBoxedFunction<&bernoulli>());
    } else if (op && (op->hasTag(at::Tag::nondeterministic_seeded) ||
                      std::any_of(op->schema().arguments().begin(), op->schema().arguments().end(), is_generator))) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&draw>());
    }
  }
}

}  // namespace

extern "C" {

void epochflow_install_interceptor() noexcept {
  static std::once_flag installed;
  std::call_once(installed, register_kernels);
}

void epochflow_begin_intercepting(uint64_t key, BatchNorm batch_norm) noexcept {
  epochflow_install_interceptor();
  scope = Scope{key, batch_norm};
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

// Returns whether an operator has drawn random numbers.
bool epochflow_end_intercepting() noexcept {
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  const auto ended = std::exchange(scope, std::nullopt);
  return ended && ended->has_drawn;
}

// Gives the key with which a new scope draws what this one will from now on. False means that there is no scope.
bool epochflow_replay_key(uint64_t* key) noexcept {
  if (scope) {
    scope->cpu_generator.reset();
    *key = scope->state;
  }
  return scope.has_value();
}

// Gives a key for a kernel that draws by itself. False means that there is no scope.
bool epochflow_draw_key(uint64_t* key) noexcept {
  if (scope) {
    scope->has_drawn = true;
    *key = scope->next();
  }
  return scope.has_value();
}

void epochflow_lock_gpu_generator(int index) noexcept { gpu_mutex(index).lock(); }

void epochflow_unlock_gpu_generator(int index) noexcept { gpu_mutex(index).unlock(); }
}

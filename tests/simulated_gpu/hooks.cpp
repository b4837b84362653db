// What libtorch_cpu.so asks of its CUDA half, and the devices' random generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <cstring>

#include "backend.h"

namespace torch::jit {
// This is declared here because its header brings in the whole of TorchScript.
TORCH_API void overrideCanFuseOnGPU(bool value);
}  // namespace torch::jit

namespace simulated {
namespace {

// Like CUDA's, its whole state is a seed and an offset, in 16 bytes.
struct DeviceGenerator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit DeviceGenerator(Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->state = state;
    return copy;
  }
};

const at::Generator& default_generator(Device device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (DeviceIndex index = 0; index < device_count(); ++index) {
      all->push_back(at::make_generator<DeviceGenerator>(cuda(index)));
      // CUDA's are seeded at random too, which shows up a program that forgets to seed them.
      all->back().seed();
    }
    return all;
  }();
  return (*generators)[device.index()];
}

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  static const c10::impl::DeviceGuardImplInterface& guard() {
    return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
  }

  void init() const override {
    cuda();
    // TorchScript would otherwise want to compile CUDA kernels from a module's third call on.
    torch::jit::overrideCanFuseOnGPU(false);
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasCUDART() const override { return true; }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return "  - CUDA is simulated on the CPU\n"; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index < device_count(); }

  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex current_device() const override { return hasCUDA() ? cuda().index() : -1; }
  DeviceIndex getCurrentDevice() const override { return cuda().index(); }
  void setCurrentDevice(DeviceIndex index) const override { guard().setDevice(cuda(index)); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    return guard().exchangeDevice(cuda(index)).index();
  }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  void deviceSynchronize(DeviceIndex index) const override { guard().synchronizeDevice(index); }

  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Device getDeviceFromPtr(void* address) const override {
    TORCH_CHECK(device_of(address) >= 0, "The specified pointer resides on host memory");
    return cuda(device_of(address));
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(cuda(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(cuda(index));
  }
};

}  // namespace

at::Generator draw_generator(const std::optional<at::Generator>& given, Device device) {
  at::Generator generator = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  std::lock_guard lock(generator.mutex());
  auto& state = generator.get<DeviceGenerator>()->state;
  state.offset += 4;
  // The seed is mixed, since a CPU generator uses only the low 32 bits of its seed, and so that a device
  // draws other numbers than the CPU does from the same seed.
  uint64_t mixed = state.seed * 0x9e3779b97f4a7c15 + state.offset;
  for (int round = 0; round < 2; ++round) mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
  return at::detail::createCPUGenerator(mixed >> 32);
}

}  // namespace simulated

namespace at {
// libtorch looks the hooks up by this name.
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, simulated::Hooks)
}  // namespace at

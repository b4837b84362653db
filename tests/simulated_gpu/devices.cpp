// Devices, streams, events and the counts. All work runs at once, so a wait is only counted.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "backend.h"

namespace simulated {

Counts counts;

namespace {

using c10::Stream;

std::atomic<bool> has_asserted{false};
thread_local DeviceIndex current_device = 0;
// Stream 0 is the default one.
thread_local c10::StreamId current_streams[MAX_DEVICES] = {};

__attribute__((destructor)) void write_counts() {
  const char* path = std::getenv("SIMULATED_GPU_COUNTS");
  if (!path || !*path) return;
  FILE* file = std::fopen(path, "w");
  if (!file) return std::perror(path);
  std::fprintf(file,
               R"({"host_waits": %ld, "pinned_copies": %ld, "operators": %ld, "tf32_products": %ld, )"
               R"("transferred_bytes": %ld, "peak_device_bytes": %ld})",
               counts.host_waits.load(), counts.pinned_copies.load(), counts.operators.load(),
               counts.tf32_products.load(), counts.transferred_bytes.load(), counts.peak_device_bytes.load());
  std::fclose(file);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    std::chrono::steady_clock::time_point recorded;
  };

  static Device checked(Device device) {
    TORCH_CHECK(device.is_cuda(), "Expected a cuda device, but got: ", device);
    return cuda(device.index());
  }
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, checked(device), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return cuda(); }
  void setDevice(Device device) const override { current_device = checked(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = cuda();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex index) const override {
    cuda(index);
    ++counts.host_waits;
  }

  Stream getStream(Device device) const override {
    return stream(device, current_streams[checked(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return stream(device, ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    Stream before = getStream(next.device());
    current_streams[before.device_index()] = next.id();
    return before;
  }
  // Returns null for the default stream, as in CUDA.
  void* getStreamNativeHandle(Stream stream) const override {
    return on_device(reinterpret_cast<void*>(stream.id()), stream.device_index());
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {
    check_health();
    ++counts.host_waits;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    checked(stream.device());
    checked(data.device());
  }

  void record(void** event, const Stream& stream, DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(stream.device_index()));
    if (!*event) *event = new Event;
    static_cast<Event*>(*event)->recorded = std::chrono::steady_clock::now();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override { counts.host_waits += event != nullptr; }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    auto span = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
    return std::chrono::duration<double, std::milli>(span).count();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace

DeviceIndex device_count() {
  static const DeviceIndex count = [] {
    const char* text = std::getenv("SIMULATED_GPUS");
    if (!text || !*text) return DeviceIndex(2);
    char* end;
    long given = std::strtol(text, &end, 10);
    if (*end || given < 0 || given > MAX_DEVICES) {
      // libtorch asks for the count where an exception may not pass.
      std::fprintf(stderr, "SIMULATED_GPUS must be from 0 to %d, not `%s`\n", MAX_DEVICES, text);
      std::abort();
    }
    return DeviceIndex(given);
  }();
  return count;
}

Device cuda(DeviceIndex index) {
  TORCH_CHECK(device_count() > 0, "No CUDA GPUs are available");
  if (index == -1) index = current_device;
  TORCH_CHECK(index >= 0 && index < device_count(), "CUDA error: invalid device ordinal");
  return Device(c10::kCUDA, index);
}

void trigger_assert() { has_asserted = true; }

void check_health() {
  static const char* fault = std::getenv("SIMULATED_GPU_FAULT");
  TORCH_CHECK(!has_asserted, "CUDA error: device-side assert triggered");
  TORCH_CHECK(!fault || counts.operators < std::atol(fault), "CUDA error: uncorrectable ECC error encountered");
}

bool on_default_stream(Device device) { return current_streams[device.index()] == 0; }

}  // namespace simulated

int simulated_gpu_current_device() { return simulated::current_device; }

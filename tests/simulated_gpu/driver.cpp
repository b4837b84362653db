// The functions of NVIDIA's driver that give its version, and tell one GPU from another.

#include <cstdio>
#include <cstdlib>

static int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

extern "C" int cuInit(unsigned) {
  constexpr int no_device = 100;
  return setting("SIMULATED_GPUS", 2) > 0 ? 0 : no_device;
}

extern "C" int cuDriverGetVersion(int* version) {
  *version = setting("SIMULATED_DRIVER", 13000);
  return 0;
}

extern "C" int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

extern "C" int cuDeviceGetPCIBusId(char* id, int length, int device) {
  std::snprintf(id, length, "0000:%02x:00.0", setting("SIMULATED_MIG", 0) ? 0 : device);
  return 0;
}

// The two functions of NVIDIA's driver that tell one GPU from another.

#include <cstring>

extern "C" int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

extern "C" int cuDeviceGetUuid_v2(char* uuid, int device) {
  std::memset(uuid, device + 1, 16);
  return 0;
}

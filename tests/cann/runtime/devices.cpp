// The chip, its modes, CANN's version, and the last error.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

Counters cann_counters;
bool saturates = false;

namespace {
constexpr char kVersion[] = "9.0.0", kDriverVersion[] = "25.5.0";
constexpr int kDriverPackage = 7, kJitCompile = 10;
std::mutex& lock = *new std::mutex;
std::string& last_error = *new std::string;
auto& options = *new std::map<int, std::string>{{kJitCompile, "disable"}};
char contexts[64];
bool active[64];
thread_local int device = -1;
}  // namespace

int fail(int code, const std::string& message) {
  std::lock_guard held(lock);
  last_error = message;
  return code;
}

extern "C" {
const char* aclrtGetSocName() {
  const char* chip = getenv("CANN_CHIP");
  return chip ? chip : "Ascend910B1";
}

const char* aclGetRecentErrMsg() {
  thread_local std::string told;
  std::lock_guard held(lock);
  told = last_error;
  return told.c_str();
}

int aclsysGetCANNVersion(int package, char* version) {
  strcpy(version, package == kDriverPackage ? kDriverVersion : kVersion);
  return kOk;
}
int aclsysGetVersionStr(const char*, char* version) { return aclsysGetCANNVersion(0, version); }

int aclrtGetDeviceCount(uint32_t* count) {
  const char* visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
  *count = !visible ? 1 : !*visible ? 0 : 1 + std::count(visible, strchr(visible, 0), ',');
  return kOk;
}
int aclrtSetDevice(int index) {
  active[device = index] = true;
  return kOk;
}
int aclrtGetDevice(int* index) {
  if (device < 0) return kNoContext;
  *index = device;
  return kOk;
}
int aclrtGetCurrentContext(char** context) {
  if (device < 0) return kNoContext;
  *context = contexts + device;
  return kOk;
}
int aclrtSetCurrentContext(char* context) { return aclrtSetDevice(context - contexts); }
int aclrtGetPrimaryCtxState(int index, uint32_t*, int* is_active) {
  *is_active = active[index];
  return kOk;
}
int aclGetDeviceCapability(uint32_t, int, int64_t* value) {
  *value = 24;  // Cores.
  return kOk;
}
int aclrtSetDeviceSatMode(int mode) {
  saturates = mode == 0;
  return kOk;
}

int aclSetCompileopt(int option, const char* value) {
  std::lock_guard held(lock);
  options[option] = value;
  return kOk;
}
size_t aclGetCompileoptSize(int option) {
  std::lock_guard held(lock);
  return options.count(option) ? options[option].size() + 1 : 0;
}
int aclGetCompileopt(int option, char* value, size_t length) {
  std::lock_guard held(lock);
  strncpy(value, options[option].c_str(), length);
  return kOk;
}
}

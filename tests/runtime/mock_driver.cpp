// Stands in for libcuda and libamdhip64 with two devices. It enforces their rules on contexts,
// capture and the `extra` list, records each launch, and fails any call on request.
#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101, kInvalidImage = 200,
              kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kUnsafeInCapture = 900;
constexpr int kRelaxed = 2, kDevices = 2, kFirstDeviceHandle = 70;
// Above 32 bits, so that a handle passed as an int is caught.
constexpr uintptr_t kFirstContext = 0x7c0000000000;
// Each device's primary context comes first, and then a green context for each.
constexpr int kContexts = 2 * kDevices, kEveryDevice = -1;

struct Module { int device; std::string image; };
struct Function { int device; std::string name; };

std::mutex records_mutex;
std::vector<std::string> records;
std::string failing_call;
int failing_status;
bool initialized, capturing;
std::atomic<int> modules_loaded;
std::atomic<uintptr_t> launch_context;
thread_local uintptr_t context;
thread_local int hip_device, capture_mode;

int cuda_device() { return context ? int(context - kFirstContext) % kDevices : -1; }

const char* error_name(int status) { return status < 1000 ? "MOCK_ERROR" : nullptr; }

int exchange_mode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int load_module(int device, Module** module, const char* image) {
  if (capturing && capture_mode != kRelaxed) return kUnsafeInCapture;
  if (std::strncmp(image, "kernels:", 8) != 0) return kInvalidImage;
  ++modules_loaded;
  *module = new Module{device, image};
  return 0;
}

int get_function(int device, Function** function, Module* module, const char* name) {
  if (module->device != device) return kInvalidHandle;
  if (capturing && capture_mode != kRelaxed) return kUnsafeInCapture;
  if (module->image.find(name) == std::string::npos) return kNotFound;
  *function = new Function{device, name};
  return 0;
}

int launch(int device, uintptr_t end_marker, Function* function, std::vector<unsigned> shape,
           uintptr_t stream, void** parameters, uintptr_t* extra) {
  if (device < 0) return kInvalidContext;
  if (function->device != device && function->device != kEveryDevice) return kInvalidHandle;
  if (parameters || extra[0] != 1 || extra[2] != 2 || extra[4] != end_marker || !shape[0])
    return kInvalidValue;
  std::string record = function->name + " " + std::to_string(device) + " " + std::to_string(stream);
  for (unsigned extent : shape) record += " " + std::to_string(extent);
  auto* arguments = reinterpret_cast<const uint64_t*>(extra[1]);
  for (size_t i = 0; i < *reinterpret_cast<size_t*>(extra[3]) / 8; ++i)
    record += " " + std::to_string(arguments[i]);
  std::lock_guard lock(records_mutex);
  records.push_back(record);
  return 0;
}

}  // namespace

#define MAY_FAIL \
  if (failing_call == __func__) return failing_status

extern "C" {

void mock_reset() {
  records.clear();
  failing_call.clear();
  initialized = capturing = false;
  modules_loaded = context = hip_device = capture_mode = 0;
}
void mock_fail(const char* call, int status) { failing_call = call, failing_status = status; }
void mock_begin_capture() { capturing = true; }
void mock_bind(int device) { context = kFirstContext + device, hip_device = device; }
void mock_bind_green(int device) { context = kFirstContext + kDevices + device; }
int mock_context() { return context - kFirstContext; }
int mock_launch_context() { return launch_context - kFirstContext; }
int mock_cuda_device() { return cuda_device(); }
int mock_hip_device() { return hip_device; }
int mock_capture_mode() { return capture_mode; }
int mock_modules_loaded() { return modules_loaded; }
int mock_launch_count() { return records.size(); }
const char* mock_launch(int index) { return records[index].c_str(); }

int cuInit(unsigned flags) {
  MAY_FAIL;
  initialized = true;
  return flags ? kInvalidValue : 0;
}
int cuDeviceGet(int* device, int ordinal) {
  MAY_FAIL;
  if (!initialized) return kNotInitialized;
  *device = kFirstDeviceHandle + ordinal;
  return ordinal < kDevices ? 0 : kInvalidDevice;
}
int cuDevicePrimaryCtxRetain(uintptr_t* primary, int device) {
  MAY_FAIL;
  *primary = kFirstContext + (device - kFirstDeviceHandle);
  return device >= kFirstDeviceHandle ? 0 : kInvalidDevice;
}
int cuCtxGetCurrent(uintptr_t* current) {
  MAY_FAIL;
  *current = context;
  return 0;
}
int cuCtxGetDevice(int* device) {
  MAY_FAIL;
  if (!context) return kInvalidContext;
  *device = kFirstDeviceHandle + cuda_device();
  return 0;
}
int cuCtxSetCurrent(uintptr_t next) {
  MAY_FAIL;
  if (next && next - kFirstContext >= kContexts) return kInvalidContext;
  context = next;
  return 0;
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  MAY_FAIL;
  return exchange_mode(mode);
}
int cuLibraryLoadData(Module** library, const char* image, void*, void*, unsigned jit_options,
                      void*, void*, unsigned library_options) {
  MAY_FAIL;
  return jit_options || library_options ? kInvalidValue : load_module(kEveryDevice, library, image);
}
int cuLibraryGetKernel(Function** kernel, Module* library, const char* name) {
  MAY_FAIL;
  return get_function(kEveryDevice, kernel, library, name);
}
int cuKernelGetFunction(Function** function, Function* kernel) {
  MAY_FAIL;
  if (!context) return kInvalidContext;
  if (capturing && capture_mode != kRelaxed) return kUnsafeInCapture;
  *function = new Function{cuda_device(), kernel->name};
  return 0;
}
int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                   uintptr_t stream, void** parameters, uintptr_t* extra) {
  MAY_FAIL;
  launch_context = context;
  return launch(cuda_device(), 0, function,
                {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared}, stream, parameters,
                extra);
}
int cuGetErrorName(int status, const char** name) {
  *name = error_name(status);
  return *name ? 0 : kInvalidValue;
}

int hipInit(unsigned flags) {
  MAY_FAIL;
  return flags ? kInvalidValue : 0;
}
int hipGetDevice(int* device) {
  MAY_FAIL;
  *device = hip_device;
  return 0;
}
int hipSetDevice(int device) {
  MAY_FAIL;
  if (device < 0 || device >= kDevices) return kInvalidDevice;
  hip_device = device;
  return 0;
}
int hipThreadExchangeStreamCaptureMode(int* mode) {
  MAY_FAIL;
  return exchange_mode(mode);
}
int hipModuleLoadData(Module** module, const char* image) {
  MAY_FAIL;
  return load_module(hip_device, module, image);
}
int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  MAY_FAIL;
  return get_function(hip_device, function, module, name);
}
int hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          uintptr_t stream, void** parameters, uintptr_t* extra) {
  MAY_FAIL;
  return launch(hip_device, 3, function,
                {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared}, stream, parameters,
                extra);
}
const char* hipGetErrorName(int status) { return error_name(status); }

}  // extern "C"

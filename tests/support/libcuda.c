// A CUDA driver for an H100 that runs nothing. It hands each launch to `on_launch`.
#include <cuda.h>

void (*on_launch)(unsigned programs, unsigned threads, unsigned shared, CUstream, void **arguments);

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
  on_launch(c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX, c->sharedMemBytes, c->hStream,
            arguments);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 << 10 : 1;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// The host's memory stands for the GPU's.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

#define GIVES(out, value) { *out = value; return CUDA_SUCCESS; }
#define SUCCEEDS { return CUDA_SUCCESS; }
#define UNEXPECTED { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, (CUcontext)1)
CUresult cuCtxGetDevice(CUdevice *device) GIVES(device, 0)
CUresult cuDeviceGet(CUdevice *device, int number) GIVES(device, number)
CUresult cuDriverGetVersion(int *version) GIVES(version, CUDA_VERSION)
CUresult cuGetErrorString(CUresult error, const char **text) GIVES(text, "not in the mock driver")
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVES(module, (CUmodule)1)
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) GIVES(f, (CUfunction)1)
CUresult cuModuleUnload(CUmodule module) SUCCEEDS
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) SUCCEEDS
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) SUCCEEDS
CUresult cuCtxSetCurrent(CUcontext context) UNEXPECTED
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) UNEXPECTED
CUresult cuCtxSetLimit(CUlimit limit, size_t value) UNEXPECTED
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) UNEXPECTED
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) UNEXPECTED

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

// Refuses what the driver's manual forbids, for 16-bit elements. The second word stays zero, since
// Triton may clear a bit there.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int refused = (size_t)address % 16 || box[0] % 8 || (swizzle && 2 * box[0] > 16u << swizzle);
  *map = (CUtensorMap){{(cuuint64_t)address}};
  for (unsigned axis = 0; axis < rank; axis++) {
    refused |= !shape[axis] || !box[axis] || box[axis] > 256 || (axis && strides[axis - 1] % 16);
    map->opaque[2 + axis] = shape[axis];
    if (axis) map->opaque[1 + rank + axis] = strides[axis - 1];
  }
  return refused ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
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

/* As much of the CUDA driver as Triton calls. It runs nothing, and tells Python of each launch. */

#include <stdint.h>

#include "cuda.h"

#define MODULES 4096

/* Python sets this, and reads the fields of the launch from the arguments. */
void (*on_launch)(uintptr_t function, const unsigned *sizes, uintptr_t stream, int together, void **parameters);

static char loaded[MODULES];
static uintptr_t count;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (++count >= MODULES) return CUDA_ERROR_OUT_OF_MEMORY;
    loaded[count] = 1;
    *module = (CUmodule)count;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    loaded[(uintptr_t)module] = 0;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    if (!loaded[(uintptr_t)function]) return CUDA_ERROR_INVALID_HANDLE;
    unsigned sizes[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->sharedMemBytes};
    int together = 0;
    for (unsigned i = 0; i < c->numAttrs; i++)
        if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) together = c->attrs[i].value.cooperative;
    on_launch((uintptr_t)function, sizes, (uintptr_t)c->hStream, together, parameters);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute what, CUdevice device) {
    *value = what == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 * 1024 : 1;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute what, CUfunction function) {
    *value = what == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

/* Each of these only writes `value` to its `out`. */
#define GIVES(value, signature) CUresult signature { *out = value; return CUDA_SUCCESS; }
GIVES((CUcontext)1, cuCtxGetCurrent(CUcontext *out))
GIVES((CUcontext)1, cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device))
GIVES(0, cuCtxGetDevice(CUdevice *out))
GIVES(0, cuCtxGetLimit(size_t *out, CUlimit limit))
GIVES(0, cuDeviceGet(CUdevice *out, int ordinal))
GIVES(CUDA_VERSION, cuDriverGetVersion(int *out))
GIVES("the kernel was unloaded", cuGetErrorString(CUresult error, const char **out))
GIVES(CU_STREAM_CAPTURE_STATUS_NONE, cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out))

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute what, CUdeviceptr pointer) {
    *(CUdeviceptr *)out = pointer;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

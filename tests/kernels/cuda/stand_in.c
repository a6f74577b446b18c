/* A stand-in for NVIDIA's driver library. It is compiled against the real cuda.h, so its symbols, types
   and constants are the driver's own. Device memory is host memory, and uploads land only when awaited. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define HANDLE(type) ((type)0x7000000012345678) /* wide, so that a handle cut to 32 bits shows */
#define CAPTURING ((CUstream)0x7000000087654321)
#define NEED(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT if (current != HANDLE(CUcontext)) return current ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_CONTEXT
#define IN_STREAM IN_CONTEXT; NEED(stream == HANDLE(CUstream))

static __thread CUcontext current;
static struct { void *to; const void *from; size_t size; } copies[64];
static long queued, landed, streams, is_capturing;
unsigned launch_shape[7], launch_size, shared_limit, opened, captured, replays, graphs;
char launch_arguments[4096];

static CUresult land(long count) {
    for (; landed < count; landed++) memcpy(copies[landed].to, copies[landed].from, copies[landed].size);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { NEED(flags == 0); return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { *count = 3; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { opened = ordinal; *device = 5; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    NEED(device == 5); strncpy(name, "Stand-in", size); return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEED(device == 5);
    *value = 8 * (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
           + 6 * (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "a reason"; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEED(device == 5); *context = HANDLE(CUcontext); return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { /* the second is for capturing */
    IN_CONTEXT; NEED(flags == CU_STREAM_NON_BLOCKING);
    *stream = streams++ % 2 ? CAPTURING : HANDLE(CUstream); return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) { IN_STREAM; return land(queued); }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEED(flags == CU_EVENT_DISABLE_TIMING); *event = calloc(1, sizeof(long)); return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) { IN_STREAM; *(long *)event = queued; return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return land(*(long *)event); }

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) { *address = malloc(size); return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT; NEED(size);
    if (size >> 32) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (CUdeviceptr)malloc(size); return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) { NEED(landed == queued); free((void *)address); return CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t *left, size_t *total) { IN_CONTEXT; *left = 5ull << 30; *total = 8ull << 30; return CUDA_SUCCESS; }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    IN_STREAM; land(queued); memset((void *)address, value, size); return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_STREAM; NEED(queued < 64);
    copies[queued].to = (void *)to, copies[queued].from = from, copies[queued++].size = size;
    return CUDA_SUCCESS;
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_STREAM; land(queued); memcpy(to, (void *)from, size); return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT; NEED(strstr(image, ".entry")); *module = HANDLE(CUmodule); return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    NEED(module == HANDLE(CUmodule) && !strcmp(name, "elementwise_kernel"));
    *function = HANDLE(CUfunction); return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    NEED(function == HANDLE(CUfunction) && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    shared_limit = value; return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    IN_CONTEXT; NEED(stream == (is_capturing ? CAPTURING : HANDLE(CUstream)));
    captured += is_capturing;
    NEED(function == HANDLE(CUfunction) && shared <= shared_limit && !parameters);
    NEED(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    NEED(extra[4] == CU_LAUNCH_PARAM_END);
    memcpy(launch_shape, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, sizeof launch_shape);
    memcpy(launch_arguments, extra[1], launch_size = *(size_t *)extra[3]);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT; NEED(stream == CAPTURING && mode == CU_STREAM_CAPTURE_MODE_RELAXED && !is_capturing);
    is_capturing = 1; return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    NEED(stream == CAPTURING && is_capturing); is_capturing = 0, graphs++, *graph = HANDLE(CUgraph); return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    NEED(graph == HANDLE(CUgraph) && !flags); graphs++, *executable = HANDLE(CUgraphExec); return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_STREAM; NEED(executable == HANDLE(CUgraphExec)); replays++; return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { NEED(graph == HANDLE(CUgraph)); graphs--; return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) {
    NEED(executable == HANDLE(CUgraphExec)); graphs--; return CUDA_SUCCESS;
}

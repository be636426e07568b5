/* A stand-in for libcuda, with two GPUs. It prints the calls that matter and fills maps with ones. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int contexts, capture_mode;

#define PRINT_ALL(values, count) \
  for (unsigned i = 0; i < (count); i++) printf(" %lld", (long long)(values)[i])

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("FAKE_CUDA") ?: "13000"), 0; }
int cuGetErrorName(int status, const char **name) { return *name = "FAKE_ERROR", 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal & ~1 ? 101 : 0; }
int cuPointerGetAttribute(int *ordinal, int attribute, uint64_t address) { return *ordinal = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return puts("retain"), 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return puts("release"), 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void **context) { return contexts--, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute == 16) return *value = 132, puts("count SMs"), 0;
  if (attribute == 160) return *value = 256 << 10, 0;
  return *value = atoi(getenv("FAKE_COMPUTE_MAJOR")), 0;
}

int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *address, uint64_t *dims,
                           uint64_t *strides, uint32_t *box, uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (getenv("FAKE_NO_CONTEXT") && !contexts) return 201;
  printf("tiled %d", type);
  PRINT_ALL(dims, rank);
  PRINT_ALL(strides, rank - 1);
  PRINT_ALL(box, rank);
  PRINT_ALL(steps, rank);
  printf(" %d %d %d %d\n", interleave, swizzle, promotion, fill);
  return memset(map, 0xFF, 128), 0;
}

int cuTensorMapEncodeIm2col(void *map, int type, unsigned rank, void *address, uint64_t *dims,
                            uint64_t *strides, int *lower, int *upper, unsigned channels,
                            unsigned pixels, uint32_t *steps, int interleave, int swizzle,
                            int promotion, int fill) {
  printf("im2col %d", type);
  PRINT_ALL(dims, rank);
  PRINT_ALL(strides, rank - 1);
  PRINT_ALL(lower, rank - 2);
  PRINT_ALL(upper, rank - 2);
  printf(" %u %u", channels, pixels);
  PRINT_ALL(steps, rank);
  printf(" %d %d %d %d\n", interleave, swizzle, promotion, fill);
  return memset(map, 0xFF, 128), 0;
}

#ifdef HAS_ALLOCATION_CLASSES
int cuTensorMapSetAllocationClass(void *map, int wanted, int *given) {
  return printf("class %d\n", wanted), 0;
}
#endif

/* Stream 9 is of a green context with 6 SMs, which are placed together in pairs. */
int cuStreamGetGreenCtx(long stream, long *green) { return *green = stream == 9, 0; }
int cuDeviceGetDevResource(int device, int *sms, int type) { return sms[24] = 132, sms[26] = 8, 0; }
int cuGreenCtxGetDevResource(long green, int *sms, int type) { return sms[24] = 6, sms[26] = 2, 0; }

int cuCtxGetDevice(int *device) {
  return *device = 0, getenv("FAKE_NO_CONTEXT") && !contexts ? 201 : 0;
}
int cuStreamIsCapturing(long stream, int *status) { return *status = stream == 7, 0; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}

/* Another thread is always capturing, in the global mode. */
#define REFUSE_UNLESS_RELAXED if (capture_mode != 2) return 900

int cuMemFreeAsync(long address, long stream) {
  REFUSE_UNLESS_RELAXED;
  return printf("free %ld %ld\n", address, stream), stream == 13 ? 400 : 0;
}

int cuMemPoolCreate(long *pool, int *properties) {
  REFUSE_UNLESS_RELAXED;
  printf("pool");
  PRINT_ALL(properties, 4);
  return puts(""), *pool = 99, 0;
}

int cuMemPoolSetAttribute(long pool, int attribute, long *value) {
  return printf("set %ld %d %ld\n", pool, attribute, *value), 0;
}

int cuMemAllocFromPoolAsync(long *address, long size, long pool, long stream) {
  REFUSE_UNLESS_RELAXED;
  return printf("take %ld %ld %ld\n", size, pool, stream), *address = 4 * size, 0;
}

int cuMemcpyDtoDAsync_v2(long to, long from, long size, long stream) {
  return printf("copy %ld %ld %ld\n", to, from, size), 0;
}

int cuMemcpy2DAsync_v2(long *copy, long stream) {
  if ((int)copy[2] != 2 || (int)copy[9] != 2 || copy[6] != copy[13]) return 1;
  return printf("rows %ld %ld %ld %ld %ld\n", copy[11], copy[4], copy[14], copy[15], copy[6]), 0;
}

int cuMemAllocAsync(long *address, long size, long stream) {
  return printf("allocate %ld %ld\n", size, stream), *address = 2048, 0;
}

/* Stream 7 is being captured, in the capture that FAKE_CAPTURE numbers. */
int cuStreamGetId(long stream, long *id) { return *id = stream, stream == 7 ? 900 : 0; }
int cuStreamGetCaptureInfo_v3(long stream, int *status, long *id, long *graph) {
  return *status = stream == 7, *graph = *id = atoi(getenv("FAKE_CAPTURE") ?: "0"), 0;
}

int cuMemAlloc_v2(long *address, long size) {
  static long count;
  REFUSE_UNLESS_RELAXED;
  return *address = ++count, printf("keep %ld\n", size), 0;
}

int cuMemsetD32Async(long address, int value, long count, long stream) {
  return printf("fill %ld %d %ld %ld\n", address, value, count, stream), 0;
}

static struct Object { void *data; void (*end)(void *); } made, of_graph[8];
int cuUserObjectCreate(void **object, void *data, void (*end)(void *)) {
  return made = (struct Object){data, end}, *object = &made, 0;
}
int cuGraphRetainUserObject(long graph, struct Object *object) { return of_graph[graph] = *object, 0; }
void destroy_graph(long graph) { of_graph[graph].end(of_graph[graph].data); }

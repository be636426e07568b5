/* A stand-in for libcuda, with one GPU. It prints the calls that matter and fills maps with ones. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int contexts;

#define PRINT_ALL(values, count) \
  for (unsigned i = 0; i < (count); i++) printf(" %lld", (long long)(values)[i])

int cuInit(unsigned flags) { return 0; }
int cuGetErrorName(int status, const char **name) { return *name = "FAKE_ERROR", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = 0, ordinal ? 101 : 0; }
int cuPointerGetAttribute(int *ordinal, int attribute, uint64_t address) { return *ordinal = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return puts("retain"), 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return puts("release"), 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void **context) { return contexts--, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute == 16) return *value = 132, puts("count SMs"), 0;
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

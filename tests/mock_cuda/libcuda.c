/* A mock of NVIDIA's driver library, with as much as Triton's launcher calls. It is an H100 that runs no code.
 *
 * Each launch adds a line of JSON to the file `launches.jsonl` in the working directory. Every pointer is accepted.
 * The declarations come from the copy of cuda.h that ships with Triton.
 */

#include <stdio.h>
#include <string.h>

#include "cuda.h"

#define SHARED_MEMORY_BYTES (227 * 1024)
#define HANDLE ((void *)1)

static int flag_of(const CUlaunchConfig *config, CUlaunchAttributeID id) {
  for (unsigned i = 0; i < config->numAttrs; i++)
    if (config->attrs[i].id == id) return 1;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  FILE *log = fopen("launches.jsonl", "a");
  fprintf(log, "{\"code\": \"%p\", \"grid\": [%u, %u, %u], \"threads\": %u, \"cooperative\": %d, \"dependent\": %d}\n",
          (void *)function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
          flag_of(config, CU_LAUNCH_ATTRIBUTE_COOPERATIVE),
          flag_of(config, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));
  fclose(log);
  return CUDA_SUCCESS;
}

/* A module's handle, and its function's, is a hash of its ELF file. So equal code has one handle in all processes. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  const unsigned char *bytes = image;
  size_t section_table_offset, hash = 14695981039346656037UL; /* FNV-1a */
  memcpy(&section_table_offset, bytes + 0x28, sizeof section_table_offset); /* The sections lie before their table. */
  for (size_t i = 0; i < section_table_offset; i++) hash = (hash ^ bytes[i]) * 1099511628211UL;
  *module = (CUmodule)hash;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_MEMORY_BYTES; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = HANDLE;
  return CUDA_SUCCESS;
}

/* These do nothing. They are defined under other names in C, because cuda.h declares each with its own parameters. */
#define SUCCEEDS(symbol) \
  CUresult mock_##symbol(void) __asm__(#symbol); \
  CUresult mock_##symbol(void) { return CUDA_SUCCESS; }

SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuTensorMapEncodeTiled)

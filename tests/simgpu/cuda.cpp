// Stands in for the CUDA runtime, the driver and cuBLAS: one H100 whose memory is host memory.
// Launches are counted and do nothing. Copies happen, and graph capture keeps CUDA's rules.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace {
using Graph = std::vector<std::function<void()>>;
struct Capture {
  Graph* graph;
  unsigned long long id;
  int mode;
  std::thread::id thread;
  bool broken;
};
struct Counts {
  std::atomic<long> torch, cublas, triton, copies, graphs, in_graphs, waits, dependent;
};
struct State {
  std::recursive_mutex lock;
  std::map<char*, size_t> memory;
  std::map<void*, Capture> captures;
  size_t used = 0, handles = 0x1000;
};
State& state = *new State;  // never destroyed: torch frees things during exit
Counts counts;
std::atomic<long> clock_ms;
thread_local bool timing;  // from a timing event until this thread next waits
thread_local int last_error, capture_mode = cudaStreamCaptureModeGlobal;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;
constexpr size_t MEMORY = 80ul << 30;
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state.lock)

cudaError_t fail(int error) { return cudaError_t(last_error = error); }

void* handle() {
  LOCKED;
  return (void*)(state.handles += 16);
}
Capture* capture_of(void* stream) {
  LOCKED;
  auto at = state.captures.find(stream);
  return at == state.captures.end() ? nullptr : &at->second;
}

// Runs `work`, or adds it to the graph that the stream is capturing. Python's work passes `in_graphs` as its `count`,
// and is not counted: it only gives values to a launch that was.
cudaError_t enqueue(void* stream, std::atomic<long>& count, std::function<void()> work = [] {}) {
  if (Capture* capture = capture_of(stream)) {
    if (capture->broken) return fail(cudaErrorStreamCaptureInvalidated);
    capture->graph->push_back([work, counted = &count != &counts.in_graphs] {
      counts.in_graphs += counted, clock_ms += counted;
      work();
    });
  } else {
    if (&count != &counts.in_graphs) count++, clock_ms += 1;
    work();
  }
  return cudaSuccess;
}

// A call that CUDA forbids during a capture fails, and breaks that capture.
cudaError_t unsafe(bool any_thread = false) {
  LOCKED;
  for (auto& [stream, c] : state.captures) {
    bool mine = c.thread == std::this_thread::get_id() && c.mode != cudaStreamCaptureModeRelaxed;
    bool global = c.mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
    if (any_thread || (capture_mode != cudaStreamCaptureModeRelaxed && (mine || global)))
      return c.broken = true, fail(cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

bool on_device(const void* pointer) {
  LOCKED;
  auto at = state.memory.upper_bound((char*)pointer);
  return at != state.memory.begin() && (--at, (char*)pointer <= at->first + at->second);
}

int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 233472;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 232448;
    default: return 0;
  }
}
}  // namespace

// Defines `name` under its linker name, so that only the arguments that matter need be listed.
#define API(name, ...)                               \
  extern "C" int sim_##name(__VA_ARGS__) asm(#name); \
  int sim_##name(__VA_ARGS__)
#define NOTHING(name) \
  API(name) { return 0; }
#define HANDLE(name)      \
  API(name, void** out) { \
    *out = handle();      \
    return 0;             \
  }
#define GIVES(name, value) \
  API(name, int* out) {    \
    *out = value;          \
    return 0;              \
  }

// For the Python side
extern "C" Counts* simgpu_counts() { return &counts; }
extern "C" int simgpu_capturing(void* stream) { return capture_of(stream) != nullptr; }
extern "C" int simgpu_timing() { return timing; }
extern "C" void simgpu_record(void* stream, void (*run)(void*), void* work) {
  enqueue(stream, counts.in_graphs, [=] { run(work); });
}

// The device
GIVES(cudaGetDeviceCount, 1);
GIVES(cudaGetDevice, 0);
GIVES(cudaDriverGetVersion, 13000);
GIVES(cuDriverGetVersion, 13000);
GIVES(cuDeviceGetCount, 1);
GIVES(cuDeviceGet, 0);
GIVES(cuCtxGetDevice, 0);
GIVES(cudaDeviceCanAccessPeer, 0);
NOTHING(cudaSetDevice);
NOTHING(cuInit);
NOTHING(cuCtxSetCurrent);
NOTHING(cuCtxSetLimit);
NOTHING(cuCtxGetLimit);
API(cuCtxGetCurrent, void** out) {
  *out = (void*)16;
  return 0;
}
API(cuDevicePrimaryCtxRetain, void** out) {
  *out = (void*)16;
  return 0;
}
API(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return 0;
}
API(cudaDeviceGetAttribute, int* out, int which) {
  *out = attribute(which);
  return 0;
}
API(cuDeviceGetAttribute, int* out, int which) {
  *out = attribute(which);
  return 0;
}
API(cudaGetDeviceProperties, cudaDeviceProp* p) {
  *p = {};
  strcpy(p->name, "Simulated H100");
  p->totalGlobalMem = MEMORY, p->major = 9, p->multiProcessorCount = 132, p->warpSize = 32, p->l2CacheSize = 50 << 20;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647, p->maxGridSize[1] = p->maxGridSize[2] = 65535, p->maxThreadsPerMultiProcessor = 2048;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448, p->sharedMemPerMultiprocessor = 233472;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->maxBlocksPerMultiProcessor = 32, p->memoryBusWidth = 5120;
  return 0;
}
API(cudaGetLastError) {
  int error = last_error;
  last_error = 0;
  return error;
}
API(cudaPeekAtLastError) { return last_error; }
API(cuGetErrorString, int, const char** out) {
  *out = "an error of the simulated driver";
  return 0;
}
API(cudaGetDriverEntryPointByVersion, const char* name, void** out, unsigned, unsigned long long, int* status) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *out ? 0 : 1;
  return 0;
}

// Memory. What is freed is unmapped, so a graph that still points there crashes.
API(cudaMalloc, void** out, size_t size) {
  LOCKED;
  if (int error = unsafe()) return error;
  if (state.used + size > MEMORY) return fail(cudaErrorMemoryAllocation);
  *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state.used += state.memory[(char*)*out] = size;
  return 0;
}
API(cudaFree, char* pointer) {
  LOCKED;
  if (int error = unsafe()) return error;
  if (auto node = state.memory.extract(pointer)) state.used -= node.mapped(), munmap(pointer, node.mapped());
  return 0;
}
API(cudaMemGetInfo, size_t* free, size_t* total) {
  *free = MEMORY - state.used, *total = MEMORY;
  return 0;
}
API(cudaHostAlloc, void** out, size_t size) { return sim_cudaMalloc(out, size); }
API(cudaFreeHost, char* pointer) { return sim_cudaFree(pointer); }
API(cudaPointerGetAttributes, cudaPointerAttributes* out, void* pointer) {
  *out = {on_device(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered, 0, pointer, pointer};
  return 0;
}
API(cuPointerGetAttribute, void** out, int, void* pointer) {
  *out = pointer;
  return on_device(pointer) ? 0 : CUDA_ERROR_INVALID_VALUE;
}
// A bare run measures the host's time, of which a GPU's large copies take none.
static bool skips(size_t size) { return size > 4096 && !strcmp(getenv("SIMGPU_MODE"), "bare"); }
API(cudaMemcpyAsync, void* to, void* from, size_t size, int, void* stream) {
  return enqueue(stream, counts.copies, [=] { if (!skips(size)) memmove(to, from, size); });
}
API(cudaMemsetAsync, void* to, int value, size_t size, void* stream) {
  return enqueue(stream, counts.copies, [=] { if (!skips(size)) memset(to, value, size); });
}
API(cudaMemcpy, void* to, void* from, size_t size) {
  counts.waits++;
  memmove(to, from, size);
  return unsafe();
}
API(cudaMemset, void* to, int value, size_t size) {
  memset(to, value, size);
  return unsafe();
}

// Streams and events. Work is done when it is queued, and the clock gives each launch one millisecond.
struct Event {
  long at;
  bool times;
};
HANDLE(cudaStreamCreate);
HANDLE(cudaStreamCreateWithFlags);
HANDLE(cudaStreamCreateWithPriority);
NOTHING(cudaStreamDestroy);
NOTHING(cudaStreamWaitEvent);
NOTHING(cudaStreamQuery);
API(cudaStreamGetPriority, void*, int* out) {
  *out = 0;
  return 0;
}
API(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return 0;
}
API(cudaDeviceSynchronize) {
  counts.waits++, timing = false;
  return unsafe(true);
}
API(cudaStreamSynchronize, void* stream) {
  counts.waits++, timing = false;
  if (Capture* capture = capture_of(stream)) return capture->broken = true, fail(cudaErrorStreamCaptureUnsupported);
  return unsafe();
}
API(cudaEventCreateWithFlags, Event** out, unsigned flags) {
  *out = new Event{0, !(flags & cudaEventDisableTiming)};
  return 0;
}
API(cudaEventCreate, Event** out) { return sim_cudaEventCreateWithFlags(out, 0); }
API(cudaEventDestroy, Event* event) {
  delete event;
  return 0;
}
API(cudaEventRecord, Event* event) {
  event->at = clock_ms, timing |= event->times;
  return 0;
}
API(cudaEventRecordWithFlags, Event* event) { return sim_cudaEventRecord(event); }
API(cudaEventQuery) { return unsafe(); }
API(cudaEventSynchronize) {
  counts.waits++, timing = false;
  return unsafe();
}
API(cudaEventElapsedTime, float* out, Event* start, Event* end) {
  *out = end->at - start->at, timing = false;
  return 0;
}

// Graphs
API(cudaThreadExchangeStreamCaptureMode, int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}
API(cudaStreamBeginCapture, void* stream, int mode) {
  LOCKED;
  if (!stream || capture_of(stream)) return fail(stream ? cudaErrorIllegalState : cudaErrorStreamCaptureUnsupported);
  state.captures[stream] = {new Graph, (unsigned long long)handle(), mode, std::this_thread::get_id(), false};
  return 0;
}
API(cudaStreamEndCapture, void* stream, Graph** out) {
  LOCKED;
  auto node = state.captures.extract(stream);
  *out = node && !node.mapped().broken ? node.mapped().graph : nullptr;
  return *out ? 0 : fail(node ? cudaErrorStreamCaptureInvalidated : cudaErrorIllegalState);
}
API(cudaStreamIsCapturing, void* stream, int* status) {
  Capture* c = capture_of(stream);
  *status = c ? 1 + c->broken : 0;
  return 0;
}
API(cudaStreamGetCaptureInfo, void* stream, int* status, unsigned long long* id, Graph** graph, void** nodes,
    void** edges, size_t* count) {
  Capture* c = capture_of(stream);
  if (id && c) *id = c->id;
  if (graph && c) *graph = c->graph;
  if (count) *count = 0;
  return sim_cudaStreamIsCapturing(stream, status);
}
API(cudaGraphGetNodes, Graph* graph, void*, size_t* count) {
  *count = graph->size();
  return 0;
}
API(cudaGraphInstantiateWithFlags, Graph** out, Graph* graph) {
  *out = new Graph(*graph);
  return 0;
}
API(cudaGraphDestroy, Graph* graph) {
  delete graph;
  return 0;
}
API(cudaGraphExecDestroy, Graph* graph) {
  delete graph;
  return 0;
}
API(cudaGraphLaunch, Graph* graph, void* stream) {
  return enqueue(stream, counts.graphs, [graph] {
    for (auto& work : *graph) work();
  });
}

// torch's own kernels
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}
HANDLE(__cudaGetKernel);
NOTHING(cudaFuncSetAttribute);
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2);
API(__cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) { return enqueue(stream, counts.torch); }
API(cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) { return enqueue(stream, counts.torch); }
API(cudaLaunchKernelExC, cudaLaunchConfig_t* config) { return enqueue(config->stream, counts.torch); }
API(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  *out = {};
  out->maxThreadsPerBlock = 1024, out->binaryVersion = out->ptxVersion = 90;
  return 0;
}

// Triton's kernels
HANDLE(cuModuleLoadData);
HANDLE(cuModuleLoad);
HANDLE(cuModuleGetFunction);
NOTHING(cuModuleUnload);
NOTHING(cuFuncSetAttribute);
NOTHING(cuFuncSetCacheConfig);
NOTHING(cuTensorMapEncodeTiled);
NOTHING(cuTensorMapEncodeIm2col);
GIVES(cuOccupancyMaxActiveClusters, 66);
API(cuFuncGetAttribute, int* out, int which) {
  *out = which == 0 ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 64 : 0;
  return 0;
}
API(cuLaunchKernel, void*, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned, void* stream) {
  return !x || !y || !z || x > 2147483647 || y > 65535 || z > 65535 ? CUDA_ERROR_INVALID_VALUE
                                                                    : int(enqueue(stream, counts.triton));
}
API(cuLaunchKernelEx, CUlaunchConfig* c, void* kernel) {
  for (unsigned i = 0; i < c->numAttrs; i++)
    if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      enqueue(c->hStream, counts.in_graphs, [] { counts.dependent++; });
  return sim_cuLaunchKernel(kernel, c->gridDimX, c->gridDimY, c->gridDimZ, 1, 1, 1, 0, c->hStream);
}

// cuBLAS
thread_local void* cublas_stream;
HANDLE(cublasCreate_v2);
HANDLE(cublasLtMatmulDescCreate);
HANDLE(cublasLtMatrixLayoutCreate);
HANDLE(cublasLtMatmulPreferenceCreate);
NOTHING(cublasDestroy_v2);
NOTHING(cublasSetWorkspace_v2);
NOTHING(cublasSetMathMode);
NOTHING(cublasGetMathMode);
NOTHING(cublasSetPointerMode_v2);
NOTHING(cublasGetPointerMode_v2);
NOTHING(cublasLtMatmulDescDestroy);
NOTHING(cublasLtMatmulDescSetAttribute);
NOTHING(cublasLtMatrixLayoutDestroy);
NOTHING(cublasLtMatrixLayoutSetAttribute);
NOTHING(cublasLtMatmulPreferenceDestroy);
NOTHING(cublasLtMatmulPreferenceSetAttribute);
API(cublasSetStream_v2, void*, void* stream) {
  cublas_stream = stream;
  return 0;
}
API(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
#define PRODUCT(name) \
  API(name) { return enqueue(cublas_stream, counts.cublas); }
PRODUCT(cublasLtMatmul);
PRODUCT(cublasGemmEx);
PRODUCT(cublasGemmStridedBatchedEx);
PRODUCT(cublasSgemm_v2);
PRODUCT(cublasDgemm_v2);
PRODUCT(cublasSgemmEx);
PRODUCT(cublasSgemmStridedBatched);
PRODUCT(cublasDgemmStridedBatched);
PRODUCT(cublasSgemv_v2);
PRODUCT(cublasDgemv_v2);
PRODUCT(cublasSdot_v2);
PRODUCT(cublasDdot_v2);
PRODUCT(cublasDotEx);

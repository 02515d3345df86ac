/* The bridge: an onnxruntime custom op that runs gradir's kernels.

   onnxruntime's C API is a table of functions that only ever grows, so the few slots that are used
   here need no header. The structures mirror those in bridge.py. */

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

typedef void *Status;
typedef void (*Function)(void);

enum { API_VERSION = 17, FAIL = 1, VARIADIC = 2, MOST_LOCALS = 96, CACHE_LINE = 64 };

static const Function *api;
#define SLOT(number, ...) ((Status(*)(__VA_ARGS__))api[number])
#define CreateStatus SLOT(0, int, const char *)
#define CreateCustomOpDomain SLOT(26, const char *, void **)
#define CustomOpDomain_Add SLOT(27, void *, const void *)
#define AddCustomOpDomain SLOT(28, void *, void *)
#define GetTensorMutableData SLOT(51, void *, void **)
#define KernelInfoGetAttribute_int64 SLOT(86, void *, const char *, int64_t *)
#define KernelContext_GetInput SLOT(90, void *, size_t, void **)
#define KernelContext_GetOutput SLOT(91, void *, size_t, const int64_t *, size_t, void **)
#define KernelContext_GetGPUComputeStream SLOT(193, void *, void **)
#define KernelContext_ParallelFor SLOT(274, void *, void (*)(void *, size_t), size_t, size_t, void *)
#define TRY(call) do { Status status = (call); if (status) return status; } while (0)

/* A size is given as itself, or as -1 - n for place n in the table that a dynamic plan is fed. */
static int64_t resolve(int64_t size, const int64_t *table) {
  return size < 0 ? table[-1 - size] : size;
}

/* A function that is run once for each task, on onnxruntime's threads. */
typedef struct {
  void (*function)(void *const *buffers, void *const *locals, const int64_t *sizes, int64_t task);
  int64_t tasks, buffer_count, local_count, size_count;
  const int64_t *buffers;     /* for each: the number of an operand or result, and a byte offset */
  const int64_t *local_bytes; /* the size of each array that a task has to itself */
  const int64_t *sizes;       /* those that the function takes */
} Stage;

/* What one node runs: stages on the host, or a launch on a device's stream. */
typedef struct {
  int64_t input_count, output_count, stage_count;
  int64_t reads_sizes;   /* whether the table follows the operands */
  const int64_t *shapes; /* for each output: its rank, and then its sizes */
  const Stage *stages;
  const char *(*launch)(void *const *addresses, void *stream); /* gives why it failed, or null */
} Entry;

/* A thread keeps its local arrays from task to task, so they stay in its cache. */
typedef struct {
  void *arrays[MOST_LOCALS];
  int64_t bytes[MOST_LOCALS];
} Locals;

static pthread_key_t locals_key;

static void free_locals(void *pointer) {
  Locals *locals = pointer;
  for (int i = 0; i < MOST_LOCALS; i++) free(locals->arrays[i]);
  free(locals);
}

__attribute__((constructor)) static void create_locals_key(void) {
  pthread_key_create(&locals_key, free_locals);
}

static Locals *locals_for(const Stage *stage, const int64_t *table) {
  Locals *locals = pthread_getspecific(locals_key);
  if (!locals) {
    if (!(locals = calloc(1, sizeof *locals))) return 0;
    pthread_setspecific(locals_key, locals);
  }
  for (int i = 0; i < stage->local_count; i++) {
    int64_t bytes = resolve(stage->local_bytes[i], table);
    if (locals->bytes[i] >= bytes) continue;
    free(locals->arrays[i]);
    locals->arrays[i] = 0, locals->bytes[i] = 0;
    if (posix_memalign(&locals->arrays[i], CACHE_LINE, bytes)) return 0;
    locals->bytes[i] = bytes;
  }
  return locals;
}

typedef struct {
  const Stage *stage;
  void *const *buffers;
  const int64_t *sizes, *table;
  volatile int is_out_of_memory;
} Job;

static void run_task(void *pointer, size_t task) {
  Job *job = pointer;
  static Locals none; /* a stage without local arrays cannot fail, which a commit relies on */
  Locals *locals = job->stage->local_count ? locals_for(job->stage, job->table) : &none;
  if (locals) job->stage->function(job->buffers, locals->arrays, job->sizes, task);
  else job->is_out_of_memory = 1;
}

static Status run_stage(const Stage *stage, void *const *addresses, const int64_t *table,
                        void *context) {
  void *buffers[stage->buffer_count + 1];
  int64_t sizes[stage->size_count + 1], tasks = resolve(stage->tasks, table);
  for (int i = 0; i < stage->buffer_count; i++)
    buffers[i] = (char *)addresses[stage->buffers[2 * i]]
                 + resolve(stage->buffers[2 * i + 1], table);
  for (int i = 0; i < stage->size_count; i++) sizes[i] = resolve(stage->sizes[i], table);
  Job job = {stage, buffers, sizes, table, 0};
  if (tasks == 1) run_task(&job, 0);
  else TRY(KernelContext_ParallelFor(context, run_task, tasks, 0, &job));
  return job.is_out_of_memory ? CreateStatus(FAIL, "Failed to allocate memory for a kernel") : 0;
}

static Status compute(const Entry *entry, void *context) {
  if (!entry) return 0; /* such a node only reads scratch memory, so that it is freed */
  void *addresses[entry->input_count + entry->output_count], *value, *stream, *table = 0;
  for (int i = 0; i < entry->input_count; i++) {
    TRY(KernelContext_GetInput(context, i, &value));
    TRY(GetTensorMutableData(value, &addresses[i]));
  }
  if (entry->reads_sizes) {
    TRY(KernelContext_GetInput(context, entry->input_count, &value));
    TRY(GetTensorMutableData(value, &table));
  }
  const int64_t *shape = entry->shapes;
  for (int i = 0; i < entry->output_count; i++, shape += 1 + shape[0]) {
    int64_t sizes[shape[0] + 1];
    for (int axis = 0; axis < shape[0]; axis++) sizes[axis] = resolve(shape[1 + axis], table);
    TRY(KernelContext_GetOutput(context, i, sizes, shape[0], &value));
    TRY(GetTensorMutableData(value, &addresses[entry->input_count + i]));
  }
  for (int i = 0; i < entry->stage_count; i++)
    TRY(run_stage(&entry->stages[i], addresses, table, context));
  if (!entry->launch) return 0;
  TRY(KernelContext_GetGPUComputeStream(context, &stream));
  const char *failure = entry->launch(addresses, stream);
  return failure ? CreateStatus(FAIL, failure) : 0;
}

/* A node names its entry by address. Only a session's own model has such nodes. */
static Status create_kernel(const void *op, const void *unused, void *info, void **kernel) {
  int64_t address;
  TRY(KernelInfoGetAttribute_int64(info, "entry", &address));
  *kernel = (void *)(intptr_t)address;
  return 0;
}

static const char *name(void) { return "Kernel"; }
static const char *cpu_provider(void) { return "CPUExecutionProvider"; }
static const char *cuda_provider(void) { return "CUDAExecutionProvider"; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t variadic(void) { return VARIADIC; }

/* OrtCustomOp, for an op whose one input and one output stand for any number of any type. */
typedef struct {
  uint32_t version;
  void *create_v1, *name, *provider, *input_type, *input_count, *output_type, *output_count,
      *compute_v1, *destroy, *input_kind, *output_kind, *input_memory, *least_inputs,
      *inputs_are_alike, *least_outputs, *outputs_are_alike, *create, *compute, *optional[16];
} CustomOp;

#define CUSTOM_OP(on)                                                                              \
  {.version = API_VERSION, .name = name, .provider = on, .input_type = zero, .input_count = one,   \
   .output_type = zero, .output_count = one, .destroy = zero, .input_kind = variadic,              \
   .output_kind = variadic, .input_memory = zero, .least_inputs = zero, .inputs_are_alike = zero,   \
   .least_outputs = one, .outputs_are_alike = zero, .create = create_kernel, .compute = compute}

static const struct {
  const char *domain;
  CustomOp op;
} ops[] = {{"gradir.cpu", CUSTOM_OP(cpu_provider)}, {"gradir.cuda", CUSTOM_OP(cuda_provider)}};

Status RegisterCustomOps(void *options, const Function *(*const *get_api)(uint32_t)) {
  static void *domains[sizeof ops / sizeof *ops]; /* sessions borrow them, so they are made once */
  api = (*get_api)(API_VERSION);
  for (int i = 0; i < sizeof ops / sizeof *ops; i++) {
    if (!domains[i]) {
      TRY(CreateCustomOpDomain(ops[i].domain, &domains[i]));
      TRY(CustomOpDomain_Add(domains[i], &ops[i].op));
    }
    TRY(AddCustomOpDomain(options, domains[i]));
  }
  return 0;
}

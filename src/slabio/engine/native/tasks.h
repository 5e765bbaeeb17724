/* The part of a small read that needs no GIL: fetching, decoding and placing blocks on threads.
 *
 * A block is a chunk, or a strided block of an uncompressed array. Each has one task, which serves
 * all the selections that touch it.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "boxes.h"
#include "decoders.h"

enum { MOST_DECODERS = 4, MOST_THREADS = 64 };
enum { WHOLE_FILE = -1 };
/* A thread takes a batch of tiny chunks at a time, and reads those that are close with one call. */
enum { TINY_CHUNK = 16384, LONGEST_BATCH = 64, BATCH_BYTES = 65536 };
typedef enum { DONE, GAVE_UP, CHANGED } Outcome;

/* One version of a file, as FileVersion.stamp. All is zero for a file that is not there. */
typedef struct {
    uint64_t inode;
    int64_t size, modified, changed;
} Stamp;

/* If the blocks differ in length, `block` is 0 and `edges` has where each starts. */
typedef struct {
    int64_t length, block, blocks;
    const int64_t *edges;
} GridAxis;

/* `to` is the place of the first cell in the result. */
typedef struct {
    uint8_t *to;
    struct {
        int64_t start, step, count, to_step;
    } axes[MOST_AXES];
} Selection;

/* A selection touches a block, whose number counts in C order. */
typedef struct {
    int64_t block;
    const Selection *selection;
} Touch;

typedef struct {
    const Touch *touches;
    int64_t count;
    const int64_t *strides;
    /* Where it is stored: in `path`, or else in the one file. A missing chunk has no offset. */
    const char *path;
    int64_t offset, size, skipped_filters;
    /* The version of `path` that the offset or the cached chunk belongs to, and the one found. */
    const void *expected;
    Stamp seen;
    /* Its stored bytes, if they were read with those of its neighbours. */
    const uint8_t *fetched;
    /* The chunk from the cache, and the place for one that the cache is to keep. */
    const uint8_t *cached;
    uint8_t *kept;
    bool is_wanted, is_decoded;
} Task;

typedef struct {
    int ndim, itemsize, swaps, descriptor, decoder_count;
    GridAxis grid[MOST_AXES];
    int64_t chunk_bytes;
    const uint8_t *fill;
    struct {
        const char *bytes;
        size_t size;
    } decoders[MOST_DECODERS];
    Task *tasks;
    int64_t task_count;
    _Atomic int64_t next;
    _Atomic int outcome;
} Work;

typedef struct {
    Buffer buffers[2], batch;
    Decoder *decoders[MOST_DECODERS];
} Worker;

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif
#define NANOSECONDS(time) ((int64_t)(time).tv_sec * 1000000000 + (time).tv_nsec)

static Stamp stamp_from(const struct stat *s)
{
    return (Stamp){s->st_ino, s->st_size, NANOSECONDS(s->st_mtim), NANOSECONDS(s->st_ctim)};
}

static bool is_current(const char *path, const void *stamp)
{
    Stamp now = {0};
#ifdef AT_STATX_FORCE_SYNC
    /* A plain stat on NFS may answer from the client's cache for a minute. */
    struct statx s;
    unsigned wanted = STATX_INO | STATX_SIZE | STATX_MTIME | STATX_CTIME;
    if (!statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, wanted, &s))
        now = (Stamp){s.stx_ino, (int64_t)s.stx_size, NANOSECONDS(s.stx_mtime),
                      NANOSECONDS(s.stx_ctime)};
#else
    struct stat s;
    if (!stat(path, &s)) now = stamp_from(&s);
#endif
    else if (errno != ENOENT)
        return false;
    return !memcmp(&now, stamp, sizeof now);
}

static inline int64_t edge(const GridAxis *axis, int64_t block)
{
    if (block == axis->blocks) return axis->length;
    return axis->block ? block * axis->block : axis->edges[block];
}

/* The cells that a selection takes from a block: their box, their place in the result, and the
 * distance of the first from the block's start. Tells whether they are all of the block. */
static bool intersect(const Work *work, const Touch *touch, const int64_t *strides, Box *box,
                      uint8_t **to, int64_t *from)
{
    bool is_whole = true;
    int64_t number = touch->block;
    *box = (Box){work->ndim, work->itemsize, work->swaps};
    *to = touch->selection->to;
    *from = 0;
    for (int i = work->ndim - 1; i >= 0; number /= work->grid[i--].blocks) {
        const GridAxis *axis = &work->grid[i];
        int64_t block = number % axis->blocks, low = edge(axis, block), high = edge(axis, block + 1);
        int64_t start = touch->selection->axes[i].start, step = touch->selection->axes[i].step;
        int64_t first = start >= low ? 0 : (low - start + step - 1) / step;
        int64_t stop = (high - start + step - 1) / step, stride = strides ? strides[i] : 0;
        if (stop > touch->selection->axes[i].count) stop = touch->selection->axes[i].count;
        box->axes[i] = (BoxAxis){stop - first, touch->selection->axes[i].to_step, step * stride};
        *to += first * box->axes[i].to_step;
        *from += (start + first * step - low) * stride;
        is_whole &= stop - first == high - low;
    }
    simplify(box);
    return is_whole;
}

/* Copies from a decoded chunk, or from one value if there are no strides. */
static void place(const Work *work, const Task *task, const uint8_t *chunk, const int64_t *strides)
{
    for (int64_t i = 0; i < task->count; i++) {
        Box box;
        uint8_t *to;
        int64_t from;
        intersect(work, &task->touches[i], strides, &box, &to, &from);
        copy_box(&box, 0, to, chunk + from);
    }
}

static bool read_strided(const Work *work, const Task *task, int descriptor, Worker *worker)
{
    for (int64_t i = 0; i < task->count; i++) {
        Box box;
        uint8_t *to;
        int64_t from;
        intersect(work, &task->touches[i], task->strides, &box, &to, &from);
        if (!read_box(&box, 0, to, descriptor, task->offset + from, worker->buffers)) return false;
    }
    return true;
}

/* The chunk's place in the result, if it can be decoded right there. */
static uint8_t *place_of_whole(const Work *work, const Task *task)
{
    Box box;
    uint8_t *to;
    int64_t from;
    intersect(work, task->touches, task->strides, &box, &to, &from);
    bool is_alike = box.ndim == 1 && is_run(&box, box.axes) && !work->swaps;
    bool is_whole = box.axes[0].count * work->itemsize == work->chunk_bytes;
    return task->count == 1 && is_alike && is_whole ? to : NULL;
}

static bool read_chunk(const Work *work, Task *task, int descriptor, Worker *worker)
{
    const size_t bytes = (size_t)work->chunk_bytes, bound = bytes + bytes / 64 + 1024;
    size_t size = (size_t)task->size;
    if (size > 2 * bound + 65536) return false;
    uint8_t *data = reserve(&worker->buffers[0], size > bound ? size : bound);
    uint8_t *spare = reserve(&worker->buffers[1], bound);
    if (!data || !spare) return false;
    if (task->fetched) memcpy(data, task->fetched, size);
    else if (!read_whole(descriptor, data, task->size, task->offset)) return false;
    uint8_t *last = task->kept ? task->kept : place_of_whole(work, task);
    for (int i = work->decoder_count - 1; i >= 0; i--) {
        if (task->skipped_filters >> i & 1) continue;
        Decoder *decoder = worker->decoders[i];
        uint8_t *to = !i && last ? last : spare;
        if (!(size = decoder->run(decoder, data, size, to, i ? bound : bytes))) return false;
        spare = data;
        data = to;
    }
    if (size != bytes) return false;
    if (last && data != last) memcpy(last, data, bytes);
    if (task->kept || !last) place(work, task, data, task->strides);
    return task->is_decoded = true;
}

static Outcome read_stored(const Work *work, Task *task, int descriptor, Worker *worker)
{
    if (task->offset < 0) return place(work, task, work->fill, NULL), DONE;
    if (work->decoder_count) return read_chunk(work, task, descriptor, worker) ? DONE : GAVE_UP;
    if (task->size != work->chunk_bytes) return GAVE_UP;
    if (task->fetched) return place(work, task, task->fetched, task->strides), DONE;
    return read_strided(work, task, descriptor, worker) ? DONE : GAVE_UP;
}

static bool lies_in_the_file(const Task *task)
{
    return !task->cached && !task->path && task->offset >= 0 && task->size > 0;
}

/* Reads the chunks of some tasks with one call, unless too much else lies between them. */
static void fetch_together(const Work *work, Task *first, Task *end, Worker *worker)
{
    int64_t start = INT64_MAX, stop = 0, count = 0, wanted = 0;
    for (Task *task = first; task < end; task++) {
        if (!lies_in_the_file(task)) continue;
        if (task->offset < start) start = task->offset;
        if (task->offset + task->size > stop) stop = task->offset + task->size;
        count++, wanted += task->size;
    }
    /* HDF5 puts the nodes of its index between the chunks. */
    if (count < 2 || wanted > 4 * BATCH_BYTES || stop - start > wanted + wanted / 2 + GAP) return;
    uint8_t *bytes = reserve(&worker->batch, (size_t)(stop - start));
    if (!read_whole(work->descriptor, bytes, stop - start, start)) return;
    for (Task *task = first; task < end; task++)
        if (lies_in_the_file(task)) task->fetched = bytes + (task->offset - start);
}

static Outcome perform(const Work *work, Task *task, Worker *worker)
{
    if (task->cached) {
        if (task->path && !is_current(task->path, task->expected)) return CHANGED;
        return place(work, task, task->cached, task->strides), DONE;
    }
    if (!task->path) return read_stored(work, task, work->descriptor, worker);
    struct stat status;
    Outcome outcome = GAVE_UP;
    int descriptor = open(task->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0 ? errno == ENOENT : !fstat(descriptor, &status) && S_ISREG(status.st_mode)) {
        if (descriptor < 0) task->offset = -1;
        else task->seen = stamp_from(&status);
        if (task->size == WHOLE_FILE) task->size = task->seen.size;
        bool is_other = task->expected && memcmp(task->expected, &task->seen, sizeof(Stamp));
        outcome = is_other ? CHANGED : read_stored(work, task, descriptor, worker);
    }
    if (descriptor >= 0) close(descriptor);
    return outcome;
}

static void *serve(void *shared)
{
    Work *work = shared;
    Worker worker = {0};
    for (int i = 0; i < work->decoder_count; i++) {
        if ((worker.decoders[i] = malloc(work->decoders[i].size)))
            memcpy(worker.decoders[i], work->decoders[i].bytes, work->decoders[i].size);
        else
            work->outcome = GAVE_UP;
    }
    bool is_tiny = work->chunk_bytes && work->chunk_bytes < TINY_CHUNK;
    int64_t batch = is_tiny ? BATCH_BYTES / work->chunk_bytes : 1;
    if (batch > LONGEST_BATCH) batch = LONGEST_BATCH;
    while (work->outcome == DONE) {
        int64_t first = atomic_fetch_add(&work->next, batch), left = work->task_count - first;
        if (left <= 0) break;
        Task *task = work->tasks + first, *end = task + (left < batch ? left : batch);
        fetch_together(work, task, end, &worker);
        for (; task < end && work->outcome == DONE; task++) {
            Outcome outcome = perform(work, task, &worker);
            if (outcome != DONE) work->outcome = outcome;
        }
    }
    for (int i = 0; i < work->decoder_count; i++) {
        if (worker.decoders[i]) worker.decoders[i]->finish(worker.decoders[i]);
        free(worker.decoders[i]);
    }
    free(worker.buffers[0].bytes);
    free(worker.buffers[1].bytes);
    free(worker.batch.bytes);
    return NULL;
}

/* Threads live for one call, so none leaks and a fork finds none. */
static void perform_all(Work *work, int helpers)
{
    pthread_t threads[MOST_THREADS];
    int started = 0;
    while (started < helpers && started < MOST_THREADS
           && !pthread_create(&threads[started], NULL, serve, work))
        started++;
    serve(work);
    while (started) pthread_join(threads[--started], NULL);
}

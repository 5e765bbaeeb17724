/* A small read from start to end: from the caller's integers and slices to the filled array.
 *
 * With the GIL, this parses the selections, finds the blocks that they touch and asks the cache for
 * them. tasks.h does the rest without it. plans.py describes the arguments.
 *
 * This module is optional and reports no errors of the selection or the file: where it gives up,
 * the general path does the work again, and raises.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <time.h>

#include "tasks.h"

/* The general path shows an interrupt sooner, and cuts large blocks among the threads. */
enum { MOST_TOUCHES = 1 << 20, MOST_DECODED = 1 << 30 };
/* What a thread must have to do to repay its start, in bytes to decode. Reading and copying a byte
 * take an eighth as long, and so many bytes as long as a system call. */
enum { WORTH_A_THREAD = 96 * 1024, FASTER_TO_COPY = 8, A_CALL = 1024 };
enum { STRIDED, INDEXED, OBJECTS, CACHED };

typedef struct {
    int kind;
    Py_ssize_t most_bytes, capacity;
    Py_buffer axes, edges, strides, table, fill;
    PyObject *allocate, *dtype, *decoders, *locate, *threads;
    PyObject *token, *entries, *refresh, *make_room, *keep;
} Plan;

/* The references that keep a task's memory alive. */
typedef struct {
    PyObject *key, *entry, *place, *chunk;
} Owners;

typedef struct {
    Plan plan;
    Work work;
    Py_buffer out;
    Selection *selections;
    Touch *touches;
    Owners *owners;
    int64_t touch_count, touch_space, cost;
    /* The version of the one file. */
    PyObject *stamp;
} Read;

/* How many threads are in this module without the GIL. Changed only with it. */
static int busy;

static bool parse_plan(PyObject *tuple, Plan *p, Work *work)
{
    long long chunk_bytes;
    if (!PyArg_ParseTuple(tuple, "iOOipy*y*y*y*nLy*O!OOOO!nOOO", &p->kind, &p->allocate, &p->dtype,
                          &work->itemsize, &work->swaps, &p->axes, &p->edges, &p->strides,
                          &p->table, &p->most_bytes, &chunk_bytes, &p->fill, &PyTuple_Type,
                          &p->decoders, &p->locate, &p->threads, &p->token, &PyDict_Type,
                          &p->entries, &p->capacity, &p->refresh, &p->make_room, &p->keep))
        return false;
    const int64_t *axes = p->axes.buf, *edges = p->edges.buf;
    work->ndim = (int)(p->axes.len / 24);
    work->chunk_bytes = chunk_bytes;
    work->fill = p->fill.buf;
    work->decoder_count = (int)PyTuple_Size(p->decoders);
    if (work->ndim > MOST_AXES || work->decoder_count > MOST_DECODERS) return false;
    for (int i = 0; i < work->ndim; i++, axes += 3) {
        work->grid[i] = (GridAxis){axes[0], axes[1], axes[2], edges};
        if (!axes[1]) edges += axes[2];
    }
    for (int i = 0; i < work->decoder_count; i++) {
        PyObject *decoder = PyTuple_GetItem(p->decoders, i);
        if (!(work->decoders[i].bytes = PyBytes_AsString(decoder))) return false;
        work->decoders[i].size = (size_t)PyBytes_Size(decoder);
    }
    return true;
}

/* An axis that an integer drops gets a `to_step` of 0, and the others 1. */
static bool parse_axis(PyObject *item, int64_t length, Selection *selection, int axis)
{
    Py_ssize_t start = 0, stop, step = 1, count = length;
    bool is_kept = !item || PySlice_Check(item);
    if (item && is_kept) {
        if (PySlice_Unpack(item, &start, &stop, &step) || step < 0) return PyErr_Clear(), false;
        count = PySlice_AdjustIndices(length, &start, &stop, step);
    } else if (item) {
        if (PyBool_Check(item) || !PyIndex_Check(item)) return false;
        /* A tensor of one cell has an index too, but keeps its axis. */
        if (!PyLong_Check(item) && PyMapping_Check(item) && PyObject_Length(item) >= 0) return false;
        PyErr_Clear();
        start = PyNumber_AsSsize_t(item, NULL);
        if (PyErr_Occurred() || start < -length || start >= length) return PyErr_Clear(), false;
        start += start < 0 ? length : 0;
        count = 1;
    }
    selection->axes[axis].start = start;
    selection->axes[axis].step = count > 1 ? step : 1;
    selection->axes[axis].count = count;
    selection->axes[axis].to_step = is_kept;
    return count > 0;
}

static bool parse_selection(const Work *work, PyObject *key, Selection *selection)
{
    bool is_tuple = PyTuple_Check(key), has_dots = false;
    Py_ssize_t items = is_tuple ? PyTuple_Size(key) : 1;
    int axis = 0;
    for (Py_ssize_t i = 0; i < items; i++) {
        PyObject *item = is_tuple ? PyTuple_GetItem(key, i) : key;
        if (item != Py_Ellipsis) {
            if (axis == work->ndim || !parse_axis(item, work->grid[axis].length, selection, axis))
                return false;
            axis++;
            continue;
        }
        if (has_dots) return false;
        for (has_dots = true; axis < work->ndim - (items - i - 1); axis++)
            if (!parse_axis(NULL, work->grid[axis].length, selection, axis)) return false;
    }
    for (; axis < work->ndim; axis++)
        if (!parse_axis(NULL, work->grid[axis].length, selection, axis)) return false;
    return true;
}

/* The array for results like the first selection's, or NULL if they are too large. */
static PyObject *allocate(const Read *read, Py_ssize_t count, int stacked, PyObject *out)
{
    const Selection *first = read->selections;
    double bytes = read->work.itemsize;
    int ndim = stacked;
    for (int i = 0; i < read->work.ndim; i++) {
        bytes *= (double)first->axes[i].count;
        ndim += (int)first->axes[i].to_step;
    }
    if (bytes > (double)read->plan.most_bytes || bytes * (double)count > MOST_DECODED) return NULL;
    if (out != Py_None) return Py_NewRef(out);
    PyObject *shape = PyTuple_New(ndim);
    for (int i = -stacked, at = 0; shape && i < read->work.ndim; i++) {
        if (i >= 0 && !first->axes[i].to_step) continue;
        PyObject *length = PyLong_FromLongLong(i < 0 ? count : first->axes[i].count);
        if (!length || PyTuple_SetItem(shape, at++, length)) Py_CLEAR(shape);
    }
    if (!shape) return NULL;
    out = PyObject_CallFunctionObjArgs(read->plan.allocate, shape, read->plan.dtype, NULL);
    Py_DECREF(shape);
    return out;
}

/* Gives a selection its place in the result, which must have its shape. */
static bool aim(const Read *read, Selection *selection, Py_ssize_t number, int stacked)
{
    const Py_buffer *out = &read->out;
    int at = stacked;
    selection->to = (uint8_t *)out->buf + (stacked ? number * out->strides[0] : 0);
    for (int i = 0; i < read->work.ndim; i++) {
        if (!selection->axes[i].to_step) continue;
        if (at == out->ndim || out->shape[at] != selection->axes[i].count) return false;
        selection->axes[i].to_step = out->strides[at++];
    }
    return at == out->ndim;
}

static int64_t last_not_above(const int64_t *sorted, int64_t count, int64_t value)
{
    int64_t low = 0;
    while (count > 1) {
        int64_t half = count / 2;
        low += sorted[low + half] <= value ? half : 0;
        count -= half;
    }
    return low;
}

/* Lists the blocks that a selection touches, among those whose leading axes give `number`. */
static bool touch(Read *read, const Selection *selection, int i, int64_t number)
{
    if (i == read->work.ndim) {
        if (read->touch_count == read->touch_space) {
            read->touch_space = 2 * read->touch_space + 16;
            Touch *more = realloc(read->touches, (size_t)read->touch_space * sizeof *more);
            if (!more) return false;
            read->touches = more;
        }
        read->touches[read->touch_count++] = (Touch){number, selection};
        return read->touch_count <= MOST_TOUCHES;
    }
    const GridAxis *axis = &read->work.grid[i];
    const int64_t start = selection->axes[i].start, step = selection->axes[i].step;
    for (int64_t at = 0; at < selection->axes[i].count;) {
        int64_t cell = start + at * step;
        int64_t block =
            axis->block ? cell / axis->block : last_not_above(axis->edges, axis->blocks, cell);
        if (!touch(read, selection, i + 1, number * axis->blocks + block)) return false;
        at = (edge(axis, block + 1) - start + step - 1) / step;
    }
    return true;
}

static int by_block(const void *a, const void *b)
{
    int64_t first = ((const Touch *)a)->block, second = ((const Touch *)b)->block;
    return (first > second) - (first < second);
}

/* Finds where a task's block is stored. */
static bool locate(const Plan *plan, const Work *work, Task *task, Owners *owners)
{
    const int64_t block = task->touches->block, *table = plan->table.buf;
    task->strides = plan->strides.buf;
    if (plan->kind == STRIDED) {
        task->offset = table[block];
        task->strides += block * work->ndim;
    } else if (plan->kind == INDEXED) {
        int64_t count = plan->table.len / 32, row = last_not_above(table, count, block);
        task->offset = table[row] == block ? table[count + row] : -1;
        task->size = table[2 * count + row];
        task->skipped_filters = table[3 * count + row];
    } else if (plan->locate != Py_None) {
        long long offset, size;
        PyObject *stamp;
        if (!(owners->place = PyObject_CallFunction(plan->locate, "L", (long long)block))
            || owners->place == Py_None
            || !PyArg_ParseTuple(owners->place, "yLLO", &task->path, &offset, &size, &stamp)
            || (stamp != Py_None && !(task->expected = PyBytes_AsString(stamp))))
            return false;
        task->offset = offset;
        task->size = size;
    }
    return true;
}

static bool look_in_cache(const Read *read, Task *task, Owners *owners)
{
    const Plan *plan = &read->plan;
    if (!(owners->key = Py_BuildValue("OL", plan->token, (long long)task->touches->block)))
        return false;
    if (!(owners->entry = Py_XNewRef(PyDict_GetItem(plan->entries, owners->key)))) return true;
    const char *stamp = PyBytes_AsString(PyTuple_GetItem(owners->entry, 0));
    if (!task->path && memcmp(stamp, PyBytes_AsString(read->stamp), sizeof(Stamp))) return true;
    task->expected = stamp;
    task->cached = (const uint8_t *)PyBytes_AsString(PyTuple_GetItem(owners->entry, 1));
    PyObject *none = PyObject_CallFunctionObjArgs(plan->refresh, owners->key, NULL);
    Py_XDECREF(none);
    return none;
}

/* Makes a task of each block. A chunk that is read in part is marked to be kept, as long as the
 * read's own chunks fit in the cache together. */
static bool make_tasks(Read *read)
{
    const Plan *plan = &read->plan;
    Work *work = &read->work;
    work->tasks = calloc((size_t)read->touch_count, sizeof *work->tasks);
    read->owners = calloc((size_t)read->touch_count, sizeof *read->owners);
    if (!work->tasks || !read->owners) return false;
    int64_t space = plan->capacity, kept = 0, decoded = 0;
    for (const Touch *next = read->touches, *end = next + read->touch_count; next < end;) {
        Owners *owners = &read->owners[work->task_count];
        Task *task = &work->tasks[work->task_count++];
        for (task->touches = next; next < end && next->block == task->touches->block; next++)
            task->count++;
        if (!locate(plan, work, task, owners)) return false;
        if (plan->capacity && !look_in_cache(read, task, owners)) return false;
        if (task->cached) space--;
        else if (plan->kind == CACHED) return false;
        else if (work->decoder_count && task->offset >= 0) decoded++;
        if (task->path || !task->cached) read->cost += task->count * A_CALL;
    }
    if (decoded && work->chunk_bytes > MOST_DECODED / decoded) return false;
    read->cost += decoded * work->chunk_bytes + read->out.len / FASTER_TO_COPY;
    for (Task *task = work->tasks; decoded && task < work->tasks + work->task_count; task++) {
        Box box;
        uint8_t *to;
        int64_t from;
        task->is_wanted = kept < space && !task->cached && task->offset >= 0
                          && !intersect(work, task->touches, NULL, &box, &to, &from);
        kept += task->is_wanted;
    }
    if (!kept) return true;
    PyObject *none = PyObject_CallFunction(plan->make_room, "LL", (long long)kept,
                                           (long long)work->chunk_bytes);
    Py_XDECREF(none);
    for (int64_t i = 0; none && i < work->task_count; i++) {
        if (!work->tasks[i].is_wanted) continue;
        if (!(read->owners[i].chunk = PyBytes_FromStringAndSize(NULL, work->chunk_bytes)))
            return false;
        work->tasks[i].kept = (uint8_t *)PyBytes_AsString(read->owners[i].chunk);
    }
    return none;
}

/* Offers the new chunks to the cache, with the time at which the read began. */
static bool keep_chunks(const Read *read, long long began)
{
    PyObject *list = NULL, *none = NULL;
    for (int64_t i = 0; i < read->work.task_count; i++) {
        const Task *task = &read->work.tasks[i];
        if (!task->kept || !task->is_decoded) continue;
        if (!list && !(list = PyList_New(0))) return false;
        PyObject *stamp = task->path ? PyBytes_FromStringAndSize((char *)&task->seen, sizeof(Stamp))
                                     : Py_NewRef(read->stamp);
        PyObject *item = Py_BuildValue("O(NO)", read->owners[i].key, stamp, read->owners[i].chunk);
        bool added = item && !PyList_Append(list, item);
        Py_XDECREF(item);
        if (!added) return Py_DECREF(list), false;
    }
    if (!list) return true;
    Py_XDECREF(none = PyObject_CallFunction(read->plan.keep, "NL", list, began));
    return none;
}

static Outcome run(Read *read, const char *path)
{
    Work *work = &read->work;
    int64_t threads = read->cost / WORTH_A_THREAD;
    if (threads > work->task_count) threads = work->task_count;
    if (threads > 1) {
        PyObject *allowed = PyObject_CallNoArgs(read->plan.threads);
        if (!allowed) return GAVE_UP;
        long idle = PyLong_AsLong(allowed) - busy;
        Py_DECREF(allowed);
        if (threads > idle) threads = idle;
    }
    int helpers = threads > 1 ? (int)threads - 1 : 0;
    const char *stamp = PyBytes_AsString(read->stamp);
    struct timespec began;
    clock_gettime(CLOCK_REALTIME, &began);
    busy += 1 + helpers;
    Py_BEGIN_ALLOW_THREADS
    perform_all(work, helpers);
    if (*path && !is_current(path, stamp)) work->outcome = CHANGED;
    Py_END_ALLOW_THREADS
    busy -= 1 + helpers;
    return work->outcome != DONE || keep_chunks(read, NANOSECONDS(began)) ? work->outcome : GAVE_UP;
}

static Outcome read_into(Read *read, PyObject *keys, int stacked, const char *path, PyObject *out,
                         PyObject **result)
{
    Py_ssize_t count = stacked ? PyTuple_Size(keys) : 1;
    if (count < 1 || !(read->selections = malloc((size_t)count * sizeof(Selection))))
        return GAVE_UP;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *key = stacked ? PyTuple_GetItem(keys, i) : keys;
        if (!parse_selection(&read->work, key, &read->selections[i])) return GAVE_UP;
    }
    if (!(*result = allocate(read, count, stacked, out))
        || PyObject_GetBuffer(*result, &read->out, PyBUF_STRIDES | PyBUF_WRITABLE)
        || read->out.itemsize != read->work.itemsize
        || (stacked && (!read->out.ndim || read->out.shape[0] != count)))
        return GAVE_UP;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!aim(read, &read->selections[i], i, stacked) || !touch(read, &read->selections[i], 0, 0))
            return GAVE_UP;
    if (count > 1) qsort(read->touches, (size_t)read->touch_count, sizeof(Touch), by_block);
    return make_tasks(read) ? run(read, path) : GAVE_UP;
}

/* read(plan, keys, stacked, out, descriptor, path, stamp) gives the array, None if it gives up, or
 * False if a file is not the version that it was taken for. With an empty path, the caller checks
 * the version of the one file itself. */
static PyObject *read_selections(PyObject *module, PyObject *args)
{
    Read read = {0};
    PyObject *plan, *keys, *out, *result = NULL;
    const char *path;
    int stacked;
    Outcome outcome = GAVE_UP;
    if (PyArg_ParseTuple(args, "O!OpOiyS", &PyTuple_Type, &plan, &keys, &stacked, &out,
                         &read.work.descriptor, &path, &read.stamp)
        && parse_plan(plan, &read.plan, &read.work))
        outcome = read_into(&read, keys, stacked, path, out, &result);
    for (int64_t i = 0; i < read.work.task_count; i++) {
        Owners *owners = &read.owners[i];
        Py_XDECREF(owners->key);
        Py_XDECREF(owners->entry);
        Py_XDECREF(owners->place);
        Py_XDECREF(owners->chunk);
    }
    Plan *p = &read.plan;
    Py_buffer *views[] = {&p->axes, &p->edges, &p->strides, &p->table, &p->fill, &read.out};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++) PyBuffer_Release(views[i]);
    free(read.selections);
    free(read.touches);
    free(read.owners);
    free(read.work.tasks);
    if (outcome == DONE) return result;
    Py_XDECREF(result);
    return PyErr_Occurred() ? NULL : Py_NewRef(outcome == CHANGED ? Py_False : Py_None);
}

static PyMethodDef methods[] = {{"read", read_selections, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_reads", NULL, 0, methods};

PyMODINIT_FUNC PyInit__reads(void) { return PyModuleDef_Init(&definition); }

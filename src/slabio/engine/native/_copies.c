/* Many small reads and copies with one release of the GIL.
 *
 * Handing the GIL to another thread and back takes longer than copying a small chunk. This
 * module is optional and takes only the common case: where it gives up, kernels.py does the same
 * work with NumPy, and raises the error if there is one.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "vectorised.h"

enum { MOST_AXES = 8, MOST_RUNS = 1024 };
enum { CACHE_LINE = 64, SHORT_ROW = 2048, AHEAD = 2048, CELLS_AHEAD = 64 };
/* A transposing copy goes by squares of one cache line a side, in bands of so many columns. */
enum { BAND = 256 };

/* The cells that one key picks. `start` and `step` are in bytes; `listed` counts in steps. */
typedef struct {
    Py_ssize_t count, start, step;
    const int64_t *listed;
} Axis;

typedef struct {
    Py_buffer view;
    Axis axes[MOST_AXES];
    Py_buffer *lists; /* One for each axis, if any key is an array. */
} Cells;

typedef struct {
    Py_buffer buffer;
    Py_ssize_t runs;
    off_t *offsets;
    Cells target, source;
    int last_axis;
    bool transposes;
} Job;

static inline Py_ssize_t distance(const Axis *axis, Py_ssize_t i)
{
    return axis->start + (axis->listed ? axis->listed[i] : i) * axis->step;
}

VECTORISED static bool are_below(const int64_t *cells, Py_ssize_t count, Py_ssize_t length)
{
    uint64_t beyond = 0;
    for (Py_ssize_t i = 0; i < count; i++) beyond |= (uint64_t)cells[i] >= (uint64_t)length;
    return !beyond;
}

/* The positions stay in the key's own memory: a copy would take as long as moving the cells. */
static bool parse_list(PyObject *key, Cells *cells, int axis)
{
    if (!cells->lists && !(cells->lists = calloc(MOST_AXES, sizeof *cells->lists))) return false;
    Py_buffer *list = &cells->lists[axis];
    if (PyObject_GetBuffer(key, list, PyBUF_ND | PyBUF_FORMAT) || list->ndim != 1
        || list->itemsize != 8 || (strcmp(list->format, "l") && strcmp(list->format, "q")))
        return false;
    cells->axes[axis].listed = list->buf;
    cells->axes[axis].count = list->shape[0];
    return are_below(list->buf, list->shape[0], cells->view.shape[axis]);
}

/* `keys` has a slice or an array of positions for each axis, or is None for all cells. */
static bool parse_cells(PyObject *array, PyObject *keys, int flags, Cells *cells)
{
    Py_buffer *view = &cells->view;
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | flags)) return false;
    if (!view->ndim || view->ndim > MOST_AXES) return false;
    if (keys != Py_None && PyTuple_Size(keys) != view->ndim) return false;
    for (int i = 0; i < view->ndim; i++) {
        Axis *axis = &cells->axes[i];
        PyObject *key = keys == Py_None ? NULL : PyTuple_GetItem(keys, i);
        Py_ssize_t start, stop, step;
        axis->step = view->strides[i];
        if (!key) {
            axis->count = view->shape[i];
        } else if (PySlice_Check(key)) {
            if (PySlice_Unpack(key, &start, &stop, &step)) return false;
            axis->count = PySlice_AdjustIndices(view->shape[i], &start, &stop, step);
            axis->start = start * axis->step;
            axis->step *= axis->count > 1 ? step : 1;
        } else if (!parse_list(key, cells, i)) {
            return false;
        }
    }
    return true;
}

static bool rows_abut(const Axis *rows)
{
    return !rows[0].listed && !rows[1].listed && rows[0].step == rows[1].count * rows[1].step;
}

static void join_rows(Axis *rows)
{
    rows[0] = (Axis){rows[0].count * rows[1].count, rows[0].start + rows[1].start, rows[1].step};
}

/* Tells whether the arrays are contiguous along different axes, as in C and Fortran order. The
 * target's axis then becomes the last, and the source's the one before. */
static bool arrange_transpose(Job *job)
{
    Axis *to = job->target.axes, *from = job->source.axes;
    const Py_ssize_t size = job->target.view.itemsize;
    int last = job->last_axis, along[2] = {-1, -1};
    for (int i = 0; i <= last; i++) {
        if (to[i].listed || from[i].listed) return false;
        if (to[i].step == size && to[i].count * size >= CACHE_LINE) along[0] = i;
        if (from[i].step == size && from[i].count * size >= CACHE_LINE) along[1] = i;
    }
    if ((size != 4 && size != 8) || along[0] < 0 || along[1] < 0 || along[0] == along[1])
        return false;
    if (along[1] == last) along[1] = along[0];
    for (int n = 0; n < 2; n++, last--) {
        const Axis place = to[along[n]], pick = from[along[n]];
        to[along[n]] = to[last], from[along[n]] = from[last];
        to[last] = place, from[last] = pick;
    }
    return true;
}

static bool parse_copy(PyObject *copy, bool swap, Job *job)
{
    PyObject *target, *places, *source, *picks;
    const Py_buffer *to = &job->target.view, *from = &job->source.view;
    if (copy == Py_None) return true;
    if (!PyArg_UnpackTuple(copy, "copy", 4, 4, &target, &places, &source, &picks)
        || !parse_cells(target, places, PyBUF_WRITABLE, &job->target)
        || !parse_cells(source, picks, 0, &job->source) || to->ndim != from->ndim
        || to->itemsize != from->itemsize)
        return false;
    for (int i = 0; i < to->ndim; i++)
        if (job->target.axes[i].count != job->source.axes[i].count) return false;
    for (job->last_axis = to->ndim - 1; job->last_axis; job->last_axis--) {
        Axis *places = &job->target.axes[job->last_axis - 1];
        Axis *picks = &job->source.axes[job->last_axis - 1];
        if (places[1].count == 1) { /* A row of one cell is not worth a call. */
            places->start += distance(places + 1, 0);
            picks->start += distance(picks + 1, 0);
            continue;
        }
        if (!rows_abut(places) || !rows_abut(picks)) break;
        join_rows(places);
        join_rows(picks);
    }
    job->transposes = arrange_transpose(job);
    return !swap || to->itemsize == 2 || to->itemsize == 4 || to->itemsize == 8;
}

static bool parse_read(PyObject *read, Job *job)
{
    PyObject *buffer, *starts;
    long long offset;
    if (!PyArg_ParseTuple(read, "OLO!", &buffer, &offset, &PyList_Type, &starts)
        || PyObject_GetBuffer(buffer, &job->buffer, PyBUF_WRITABLE))
        return false;
    job->runs = PyList_Size(starts);
    if (!job->runs || !(job->offsets = malloc((size_t)job->runs * sizeof(off_t)))) return false;
    for (Py_ssize_t i = 0; i < job->runs; i++)
        job->offsets[i] = offset + PyLong_AsLongLong(PyList_GetItem(starts, i));
    return !PyErr_Occurred();
}

static void release_cells(Cells *cells)
{
    for (int i = 0; cells->lists && i < MOST_AXES; i++) PyBuffer_Release(&cells->lists[i]);
    free(cells->lists);
    PyBuffer_Release(&cells->view);
}

static void release(Job *job)
{
    free(job->offsets);
    PyBuffer_Release(&job->buffer);
    release_cells(&job->target);
    release_cells(&job->source);
}

#define MOVE(bits, to, from, swap)                                                              \
    {                                                                                           \
        uint##bits##_t value;                                                                   \
        memcpy(&value, from, sizeof value);                                                     \
        if (swap) value = __builtin_bswap##bits(value);                                         \
        memcpy(to, &value, sizeof value);                                                       \
    }

#define COPY_ROW(bits)                                                                          \
    if (is_run)                                                                                 \
        for (Py_ssize_t i = 0; i < bytes; i += bits / 8) MOVE(bits, to + i, from + i, true)     \
    else if (a.listed || b.listed)                                                              \
        for (Py_ssize_t i = 0; i < a.count; i++) {                                              \
            const Py_ssize_t later = Py_MIN(i + CELLS_AHEAD, a.count - 1);                      \
            __builtin_prefetch(to + distance(&a, later), 1);                                    \
            __builtin_prefetch(from + distance(&b, later));                                     \
            MOVE(bits, to + distance(&a, i), from + distance(&b, i), swap)                      \
        }                                                                                       \
    else                                                                                        \
        for (Py_ssize_t i = 0; i < a.count; i++)                                                \
            MOVE(bits, to + distance(&a, i), from + distance(&b, i), swap)

VECTORISED static void copy_row(char *restrict to, const char *restrict from, const Axis *places,
                                const Axis *picks, Py_ssize_t size, bool swap)
{
    const Axis a = *places, b = *picks;
    const bool is_run = !a.listed && !b.listed && a.step == size && b.step == size;
    const Py_ssize_t bytes = a.count * size;
    if (is_run) {
        to += a.start;
        from += b.start;
    }
    if (is_run && !swap) {
        memcpy(to, from, (size_t)bytes);
    } else if (size == 8) {
        COPY_ROW(64)
    } else if (size == 4) {
        COPY_ROW(32)
    } else if (size == 2) {
        COPY_ROW(16)
    } else {
        for (Py_ssize_t i = 0; i < a.count; i++)
            memcpy(to + distance(&a, i), from + distance(&b, i), (size_t)size);
    }
}

/* The bytes in each row, if rows are short runs with gaps between them, and else 0. The processor
 * does not foresee such jumps, and would wait for memory at the start of every row. */
static Py_ssize_t short_rows(const Axis *rows, Py_ssize_t size)
{
    Py_ssize_t bytes = rows[1].count * size;
    bool is_run = !rows[1].listed && rows[1].step == size;
    return is_run && CACHE_LINE <= bytes && bytes <= SHORT_ROW && !rows_abut(rows) ? bytes : 0;
}

static inline void ask_for(const char *plane, const Axis *rows, Py_ssize_t i, Py_ssize_t bytes)
{
    const char *row = plane + distance(rows, i) + rows[1].start;
    for (Py_ssize_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(row + at);
    __builtin_prefetch(row + bytes - 1);
}

static void copy_plane(int axis, const Job *job, char *to, const char *from, bool swap)
{
    const Axis *places = &job->target.axes[axis], *picks = &job->source.axes[axis];
    const Py_ssize_t size = job->target.view.itemsize;
    const Py_ssize_t written = short_rows(places, size), read = short_rows(picks, size);
    const Py_ssize_t ahead = written || read ? 1 + AHEAD / (written ? written : read) : 0;
    for (Py_ssize_t i = -ahead; i < places->count; i++) {
        if (written && i + ahead < places->count) ask_for(to, places, i + ahead, written);
        if (read && i + ahead < places->count) ask_for(from, picks, i + ahead, read);
        if (i >= 0)
            copy_row(to + distance(places, i), from + distance(picks, i), places + 1, picks + 1,
                     size, swap);
    }
}

/* The vectoriser turns these loops into shuffles of registers. */
#define TRANSPOSE_SQUARE(bits)                                                                  \
    {                                                                                           \
        enum { SIDE = 8 * CACHE_LINE / bits };                                                  \
        uint##bits##_t columns[SIDE][SIDE], rows[SIDE][SIDE];                                   \
        for (int j = 0; j < SIDE; j++) memcpy(columns[j], from + j * from_step, CACHE_LINE);    \
        for (int i = 0; i < SIDE; i++)                                                          \
            for (int j = 0; j < SIDE; j++) rows[i][j] = columns[j][i];                          \
        for (int i = 0; swap && i < SIDE; i++)                                                  \
            for (int j = 0; j < SIDE; j++) rows[i][j] = __builtin_bswap##bits(rows[i][j]);      \
        for (int i = 0; i < SIDE; i++) memcpy(to + i * to_step, rows[i], CACHE_LINE);           \
    }

VECTORISED static void transpose_square(char *to, Py_ssize_t to_step, const char *from,
                                        Py_ssize_t from_step, Py_ssize_t size, bool swap)
{
    if (size == 8) TRANSPOSE_SQUARE(64)
    else TRANSPOSE_SQUARE(32)
}

/* The last square along each axis overlaps the one before, so all squares are whole. The
 * lines of the square below are asked for early, since the processor foresees no such jumps. */
static void transpose_plane(int axis, const Job *job, char *to, const char *from, bool swap)
{
    const Axis *a = &job->target.axes[axis], *b = &job->source.axes[axis];
    const Py_ssize_t size = job->target.view.itemsize, side = CACHE_LINE / size;
    const Py_ssize_t rows = a[0].count, columns = a[1].count;
    to += a[0].start + a[1].start;
    from += b[0].start + b[1].start;
    for (Py_ssize_t band = 0; band < columns; band += BAND)
        for (Py_ssize_t row = 0; row < rows; row += side)
            for (Py_ssize_t column = band; column < Py_MIN(band + BAND, columns); column += side) {
                Py_ssize_t i = Py_MIN(row, rows - side), j = Py_MIN(column, columns - side);
                for (Py_ssize_t k = 0; k < side && i + 2 * side <= rows; k++) {
                    __builtin_prefetch(from + (i + side) * size + (j + k) * b[1].step, 0, 2);
                    __builtin_prefetch(to + (i + side + k) * a[0].step + j * size, 1, 2);
                }
                transpose_square(to + i * a[0].step + j * size, a[0].step,
                                 from + i * size + j * b[1].step, b[1].step, size, swap);
            }
}

static void copy_from(int axis, const Job *job, char *to, const char *from, bool swap)
{
    const Axis *places = &job->target.axes[axis], *picks = &job->source.axes[axis];
    if (axis == job->last_axis)
        copy_row(to, from, places, picks, job->target.view.itemsize, swap);
    else if (axis == job->last_axis - 1)
        (job->transposes ? transpose_plane : copy_plane)(axis, job, to, from, swap);
    else
        for (Py_ssize_t i = 0; i < places->count; i++)
            copy_from(axis + 1, job, to + distance(places, i), from + distance(picks, i), swap);
}

static bool perform(const Job *job, int descriptor, bool swap)
{
    for (Py_ssize_t i = 0; i < job->runs; i++) {
        Py_ssize_t size = job->buffer.len / job->runs;
        char *buffer = (char *)job->buffer.buf + i * size;
        if (pread(descriptor, buffer, (size_t)size, job->offsets[i]) != size) return false;
    }
    if (job->target.view.obj) copy_from(0, job, job->target.view.buf, job->source.view.buf, swap);
    return true;
}

/* copy_all(copies, swap, descriptor, reads) tells whether all of them were made. */
static PyObject *copy_all(PyObject *module, PyObject *args)
{
    PyObject *copies, *reads = NULL;
    int swap, descriptor = -1;
    if (!PyArg_ParseTuple(args, "O!p|iO!", &PyList_Type, &copies, &swap, &descriptor, &PyList_Type,
                          &reads))
        return NULL;
    Py_ssize_t count = PyList_Size(copies);
    Job *jobs = calloc((size_t)count, sizeof *jobs);
    bool done = jobs && (!reads || PyList_Size(reads) == count);
    for (Py_ssize_t i = 0; done && i < count; i++)
        done = parse_copy(PyList_GetItem(copies, i), swap, &jobs[i])
               && (!reads || parse_read(PyList_GetItem(reads, i), &jobs[i]));
    PyErr_Clear();
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; done && i < count; i++) done = perform(&jobs[i], descriptor, swap);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t i = 0; jobs && i < count; i++) release(&jobs[i]);
    free(jobs);
    return PyBool_FromLong(done);
}

static bool read_rows(int descriptor, off_t offset, Py_ssize_t rows, const Py_buffer *buffers,
                      Py_ssize_t count)
{
    struct iovec runs[MOST_RUNS];
    Py_ssize_t bytes = 0;
    int listed = 0;
    for (Py_ssize_t row = 0; row < rows; row++) {
        for (Py_ssize_t i = 0; i < count; i++) {
            Py_ssize_t size = buffers[i].len / rows;
            runs[listed++] = (struct iovec){(char *)buffers[i].buf + row * size, (size_t)size};
            bytes += size;
            if (listed < MOST_RUNS && (row < rows - 1 || i < count - 1)) continue;
            if (preadv(descriptor, runs, listed, offset) != bytes) return false;
            offset += bytes;
            bytes = listed = 0;
        }
    }
    return true;
}

/* scatter(descriptor, offset, rows, buffers) tells whether all rows were read. */
static PyObject *scatter(PyObject *module, PyObject *args)
{
    PyObject *list;
    long long offset;
    Py_ssize_t rows;
    int descriptor;
    if (!PyArg_ParseTuple(args, "iLnO!", &descriptor, &offset, &rows, &PyList_Type, &list))
        return NULL;
    Py_ssize_t count = PyList_Size(list);
    Py_buffer *buffers = calloc((size_t)count, sizeof *buffers);
    bool done = buffers && rows > 0;
    for (Py_ssize_t i = 0; done && i < count; i++)
        done = !PyObject_GetBuffer(PyList_GetItem(list, i), &buffers[i], PyBUF_WRITABLE)
               && buffers[i].len % rows == 0;
    PyErr_Clear();
    Py_BEGIN_ALLOW_THREADS
    done = done && read_rows(descriptor, offset, rows, buffers, count);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t i = 0; buffers && i < count; i++) PyBuffer_Release(&buffers[i]);
    free(buffers);
    return PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"scatter", scatter, METH_VARARGS, NULL},
    {"copy_all", copy_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_copies", NULL, 0, methods};

PyMODINIT_FUNC PyInit__copies(void) { return PyModuleDef_Init(&definition); }

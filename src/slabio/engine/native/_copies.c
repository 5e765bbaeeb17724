/* Many small reads and copies with one release of the GIL.
 *
 * Handing the GIL to another thread and back takes longer than copying a small chunk. This
 * module is optional and takes only the common case: where it gives up, kernels.py does the same
 * work with NumPy, and raises the error if there is one.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <sys/uio.h>

#include "boxes.h"

enum { MOST_RUNS = 1024 };

/* One side of a copy: an array, the keys that are arrays, and the first cell that the keys pick. */
typedef struct {
    Py_buffer view, *lists;
    uint8_t *start;
} Cells;

typedef struct {
    Py_buffer buffer;
    Py_ssize_t runs;
    off_t *offsets;
    Cells target, source;
    Box box;
} Job;

VECTORISED static bool are_below(const int64_t *cells, Py_ssize_t count, Py_ssize_t length)
{
    uint64_t beyond = 0;
    for (Py_ssize_t i = 0; i < count; i++) beyond |= (uint64_t)cells[i] >= (uint64_t)length;
    return !beyond;
}

/* Returns how many cells the key of one axis picks, or -1. It is a slice or an array of positions,
 * which stay in the key's own memory: a copy would take as long as moving the cells. */
static int64_t parse_key(PyObject *keys, Cells *cells, int axis, int64_t *step,
                         const int64_t **listed)
{
    Py_ssize_t start, stop, stride, length = cells->view.shape[axis];
    *step = cells->view.strides[axis];
    if (keys == Py_None) return length;
    PyObject *key = PyTuple_GetItem(keys, axis);
    if (PySlice_Check(key)) {
        if (PySlice_Unpack(key, &start, &stop, &stride)) return -1;
        length = PySlice_AdjustIndices(length, &start, &stop, stride);
        cells->start += length ? start * *step : 0;
        *step *= length > 1 ? stride : 1;
        return length;
    }
    if (!cells->lists && !(cells->lists = calloc(MOST_AXES, sizeof *cells->lists))) return -1;
    Py_buffer *list = &cells->lists[axis];
    if (PyObject_GetBuffer(key, list, PyBUF_ND | PyBUF_FORMAT) || list->ndim != 1
        || list->itemsize != 8 || (strcmp(list->format, "l") && strcmp(list->format, "q")))
        return -1;
    return are_below(*listed = list->buf, list->shape[0], length) ? list->shape[0] : -1;
}

/* `keys` has a key for each axis, or is None for all cells. */
static bool parse_cells(PyObject *array, PyObject *keys, int flags, Cells *cells)
{
    if (PyObject_GetBuffer(array, &cells->view, PyBUF_STRIDES | flags)) return false;
    cells->start = cells->view.buf;
    return keys == Py_None || PyTuple_Size(keys) == cells->view.ndim;
}

static bool parse_copy(PyObject *copy, bool swap, Job *job)
{
    PyObject *target, *places, *source, *picks;
    const Py_buffer *to = &job->target.view, *from = &job->source.view;
    Box *box = &job->box;
    if (copy == Py_None) return true;
    if (!PyArg_UnpackTuple(copy, "copy", 4, 4, &target, &places, &source, &picks)
        || !parse_cells(target, places, PyBUF_WRITABLE, &job->target)
        || !parse_cells(source, picks, 0, &job->source) || to->ndim != from->ndim
        || to->ndim > MOST_AXES || to->itemsize != from->itemsize || to->itemsize > INT_MAX)
        return false;
    *box = (Box){to->ndim, (int)to->itemsize, swap};
    for (int i = 0; i < box->ndim; i++) {
        BoxAxis *axis = &box->axes[i];
        axis->count = parse_key(places, &job->target, i, &axis->to_step, &axis->places);
        if (axis->count < 0
            || axis->count != parse_key(picks, &job->source, i, &axis->from_step, &axis->picks))
            return false;
    }
    simplify(box);
    /* Between C and Fortran order, each plane is to hold whole cache lines of both arrays. */
    for (int i = 0; i < box->ndim - 2; i++) {
        const BoxAxis axis = box->axes[i];
        if (is_transposed(box, &axis)) box->axes[i] = box->axes[i + 1], box->axes[i + 1] = axis;
    }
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

static bool perform(const Job *job, int descriptor)
{
    for (Py_ssize_t i = 0; i < job->runs; i++) {
        Py_ssize_t size = job->buffer.len / job->runs;
        char *buffer = (char *)job->buffer.buf + i * size;
        if (pread(descriptor, buffer, (size_t)size, job->offsets[i]) != size) return false;
    }
    if (job->box.ndim) copy_box(&job->box, 0, job->target.start, job->source.start);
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
    for (Py_ssize_t i = 0; done && i < count; i++) done = perform(&jobs[i], descriptor);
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

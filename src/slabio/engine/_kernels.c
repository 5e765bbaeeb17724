/* The byte shuffle, which NumPy has no fast form of.
 *
 * This module is optional: kernels.py has the same loops in NumPy.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>

#include "vectorised.h"

/* Below this, handing over the interpreter's lock would take longer than the work. */
#define WORTH_A_RELEASE (128 * 1024)

#define DEFINE_SHUFFLES(size)                                                                   \
    VECTORISED static void shuffle##size(uint8_t *restrict to, const uint8_t *restrict from,    \
                                         size_t items)                                          \
    {                                                                                           \
        _Pragma("GCC ivdep") for (size_t i = 0; i < items; i++)                                 \
            for (size_t plane = 0; plane < size; plane++)                                       \
                to[plane * items + i] = from[i * size + plane];                                 \
    }                                                                                           \
    VECTORISED static void unshuffle##size(uint8_t *restrict to, const uint8_t *restrict from,  \
                                           size_t items)                                        \
    {                                                                                           \
        for (size_t i = 0; i < items; i++)                                                      \
            for (size_t plane = 0; plane < size; plane++)                                       \
                to[i * size + plane] = from[plane * items + i];                                 \
    }

DEFINE_SHUFFLES(2)
DEFINE_SHUFFLES(4)
DEFINE_SHUFFLES(8)

typedef void Shuffle(uint8_t *restrict, const uint8_t *restrict, size_t);

/* shuffle(target, source, itemsize, forward), for whole items of 2, 4 or 8 bytes. */
static PyObject *shuffle(PyObject *module, PyObject *args)
{
    Py_buffer target, source;
    int size, forward;
    if (!PyArg_ParseTuple(args, "w*y*ip", &target, &source, &size, &forward)) return NULL;
    Shuffle *loop = size == 2   ? (forward ? shuffle2 : unshuffle2)
                    : size == 4 ? (forward ? shuffle4 : unshuffle4)
                    : size == 8 ? (forward ? shuffle8 : unshuffle8)
                                : NULL;
    int fits = loop && target.len == source.len && source.len % size == 0;
    if (fits) {
        PyThreadState *state = source.len >= WORTH_A_RELEASE ? PyEval_SaveThread() : NULL;
        loop(target.buf, source.buf, (size_t)(source.len / size));
        if (state) PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&source);
    return PyBool_FromLong(fits);
}

static PyMethodDef methods[] = {
    {"shuffle", shuffle, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }

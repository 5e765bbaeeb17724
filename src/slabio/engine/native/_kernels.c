/* Filters for a batch of chunks, with one release of the GIL.
 *
 * The byte shuffle is done here, since NumPy has no fast form of it. The codecs are those that
 * imagecodecs and isal have loaded, given by their functions' addresses, so nothing is linked.
 *
 * This module is optional and reports no errors: where it gives up, the filter's Python
 * code takes the chunks one by one.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "decoders.h"
#include "planes.h"
#include "vectorised.h"

/* Below this, handing over the GIL would take longer than the work. */
#define WORTH_A_RELEASE (128 * 1024)

typedef struct {
    int level, itemsize, shuffle, blocksize;
    const char *compressor;
    unsigned long long create, code, destroy, transpose, checksum, isal_init, isal_deflate;
    void *state;
    int is_gzip;
    Deflater deflater;
} Settings;

/* Tells the size of the result, or 0 if there is none. */
typedef size_t Codec(Settings *, const uint8_t *from, size_t size, uint8_t *to, size_t space);

#define CALL(address, result, ...) ((result(*)(__VA_ARGS__))(uintptr_t)(address))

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

static size_t shuffle_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    void (*loop)(uint8_t *restrict, const uint8_t *restrict, size_t) =
        s->itemsize == 2   ? (s->shuffle ? shuffle2 : unshuffle2)
        : s->itemsize == 4 ? (s->shuffle ? shuffle4 : unshuffle4)
        : s->itemsize == 8 ? (s->shuffle ? shuffle8 : unshuffle8)
                           : NULL;
    if (!loop || size > space || size % (size_t)s->itemsize) return 0;
    loop(to, from, size / (size_t)s->itemsize);
    return size;
}

/* A raw stream between the header and the trailer of zlib or gzip. */
static size_t deflate_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    Deflater *d = &s->deflater;
    d->create = CALL(s->create, void *, int);
    d->compress = CALL(s->code, size_t, void *, const void *, size_t, void *, size_t);
    d->isal_init = CALL(s->isal_init, void, IsalStream *);
    d->isal_deflate = CALL(s->isal_deflate, int, IsalStream *);
    size_t head = s->is_gzip ? 10 : 2, tail = s->is_gzip ? 8 : 4;
    if (d->planes < 1 || space < size + size / 64 + 1024) return 0;
    memcpy(to, s->is_gzip ? "\x1f\x8b\x08\0\0\0\0\0\0\xff" : "\x78\x5e", head);
    size_t made = deflate_planes(d, from, size, to + head, space - head - tail);
    if (!made) return 0;
    uint32_t seed = s->is_gzip ? 0 : 1;
    uint64_t sum = CALL(s->checksum, uint32_t, uint32_t, const void *, size_t)(seed, from, size);
    uint64_t trailer = s->is_gzip ? sum | (uint64_t)size << 32 : __builtin_bswap32((uint32_t)sum);
    for (size_t i = 0; i < tail; i++) to[head + made + i] = (uint8_t)(trailer >> 8 * i);
    return head + made + tail;
}

/* For zlib or gzip. libdeflate stops after the first member, and a gzip stream may have several. */
static size_t inflate_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    size_t taken = 0, made = 0;
    if (!s->state && !(s->state = CALL(s->create, void *, void)())) return 0;
    int failure = CALL(s->code, int, void *, const void *, size_t, void *, size_t, size_t *,
                       size_t *)(s->state, from, size, to, space, &taken, &made);
    return failure || taken != size ? 0 : made;
}

/* zstd reports an error as a size that no buffer has. */
static size_t zstd_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (!s->state && !(s->state = CALL(s->create, void *, void)())) return 0;
    size_t made = CALL(s->code, size_t, void *, void *, size_t, const void *, size_t,
                       int)(s->state, to, space, from, size, s->level);
    return made > space ? 0 : made;
}

static size_t unzstd_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (!s->state && !(s->state = CALL(s->create, void *, void)())) return 0;
    size_t made = CALL(s->code, size_t, void *, void *, size_t, const void *,
                       size_t)(s->state, to, space, from, size);
    return made > space ? 0 : made;
}

static size_t blosc_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (s->itemsize < 1 || size % (size_t)s->itemsize || space > INT_MAX) return 0;
    int made = CALL(s->code, int, int, int, size_t, size_t, const void *, void *, size_t,
                    const char *, size_t, int)(s->level, s->shuffle, (size_t)s->itemsize, size,
                                               from, to, space, s->compressor,
                                               (size_t)s->blocksize, 1);
    return made > 0 ? (size_t)made : 0;
}

static size_t unblosc_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    /* Blosc trusts the size in its header, and would read past a chunk that is cut short. */
    if (size < 16 || space > INT_MAX
        || (from[12] | from[13] << 8 | from[14] << 16 | (size_t)from[15] << 24) > size)
        return 0;
    int made = CALL(s->code, int, const void *, void *, size_t, int)(from, to, space, 1);
    return made > 0 ? (size_t)made : 0;
}

static size_t unlzf_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (!size || size > UINT_MAX || space > UINT_MAX) return 0;
    return CALL(s->code, unsigned, const void *, unsigned, void *, unsigned)(from, (unsigned)size,
                                                                             to, (unsigned)space);
}

static size_t unlz4_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (size > INT_MAX || space > INT_MAX) return 0;
    int made = CALL(s->code, int, const void *, void *, int, int)(from, to, (int)size, (int)space);
    return made > 0 ? (size_t)made : 0;
}

static uint64_t big_endian(const uint8_t *from, size_t bytes)
{
    uint64_t value = 0;
    while (bytes--) value = value << 8 | *from++;
    return value;
}

/* HDF5's LZ4 and bitshuffle filters start a chunk with its decoded size and that of a block, and
 * put the stored size before each block. Bitshuffle leaves the last few items out of its blocks. */
static size_t decode_blocks(Codec *decode, Settings *s, const uint8_t *from, size_t size,
                            uint8_t *to, size_t space)
{
    if (size < 12 || (s->transpose && s->itemsize < 1)) return 0;
    uint64_t total = big_endian(from, 8), block = big_endian(from + 8, 4);
    size_t itemsize = (size_t)s->itemsize, unit = s->transpose ? 8 * itemsize : 1;
    if (total > space || !block || block % unit) return 0;
    size_t at = 12, done = 0, end = total - total % unit;
    uint8_t *shuffled = s->transpose ? malloc(block < end ? block : end + 1) : NULL;
    bool is_sound = shuffled || !s->transpose;
    while (is_sound && done < end && size - at >= 4) {
        size_t stored = big_endian(from + at, 4), wanted = block < end - done ? block : end - done;
        if (stored > size - (at += 4))
            is_sound = false;
        else if (shuffled)
            is_sound = decode(s, from + at, stored, shuffled, wanted) == wanted
                       && CALL(s->transpose, int64_t, const void *, void *, size_t,
                               size_t)(shuffled, to + done, wanted / itemsize, itemsize) >= 0;
        else if (stored == wanted)
            memcpy(to + done, from + at, wanted);
        else
            is_sound = decode(s, from + at, stored, to + done, wanted) == wanted;
        at += stored, done += wanted;
    }
    free(shuffled);
    if (!is_sound || done < end || size - at < total - end) return 0;
    memcpy(to + end, from + at, total - end);
    return total;
}

#define DEFINE_BLOCKS(name, decode)                                                             \
    static size_t name##_one(Settings *s, const uint8_t *from, size_t size, uint8_t *to,        \
                             size_t space)                                                      \
    {                                                                                           \
        return decode_blocks(decode, s, from, size, to, space);                                 \
    }

DEFINE_BLOCKS(unlz4_blocks, unlz4_one)
DEFINE_BLOCKS(unbitshuffle_lz4, unlz4_one)
DEFINE_BLOCKS(unbitshuffle_zstd, unzstd_one)

static PyObject *as_list(const size_t *sizes, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *size = PyLong_FromSize_t(sizes[i]);
        if (!size || PyList_SetItem(list, i, size)) Py_CLEAR(list);
    }
    return list;
}

/* Each chunk gets an equal part of `memory`. Gives the sizes of all results, or an empty list. */
static PyObject *for_each(Codec *codec, Settings *settings, PyObject *list, PyObject *memory)
{
    Py_ssize_t count = PyList_Size(list), bytes = 0;
    Py_buffer buffers = {0}, *chunks = calloc((size_t)count, sizeof *chunks);
    size_t *sizes = calloc((size_t)count, sizeof *sizes);
    bool done = count && chunks && sizes && !PyObject_GetBuffer(memory, &buffers, PyBUF_WRITABLE);
    for (Py_ssize_t i = 0; done && i < count; bytes += chunks[i++].len)
        done = !PyObject_GetBuffer(PyList_GetItem(list, i), &chunks[i], PyBUF_SIMPLE);
    PyErr_Clear();
    bool is_brief = codec == shuffle_one && bytes < WORTH_A_RELEASE;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    for (Py_ssize_t i = 0; done && i < count; i++) {
        size_t space = (size_t)(buffers.len / count);
        uint8_t *to = (uint8_t *)buffers.buf + (size_t)i * space;
        done = (sizes[i] = codec(settings, chunks[i].buf, (size_t)chunks[i].len, to, space));
    }
    if (settings->state) CALL(settings->destroy, void, void *)(settings->state);
    for (int i = 0; i < 2; i++)
        if (settings->deflater.compressors[i])
            CALL(settings->destroy, void, void *)(settings->deflater.compressors[i]);
    free(settings->deflater.isal);
    if (thread) PyEval_RestoreThread(thread);
    for (Py_ssize_t i = 0; chunks && i < count; i++) PyBuffer_Release(&chunks[i]);
    PyBuffer_Release(&buffers);
    PyObject *result = as_list(sizes, done ? count : 0);
    free(chunks);
    free(sizes);
    return result;
}

typedef struct {
    Decoder decoder;
    Codec *codec;
    Settings settings;
} Packed;

static size_t run_packed(void *self, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    return ((Packed *)self)->codec(&((Packed *)self)->settings, from, size, to, space);
}

static void finish_packed(void *self)
{
    Settings *s = &((Packed *)self)->settings;
    if (s->state) CALL(s->destroy, void, void *)(s->state);
}

/* With None for the buffers, a filter gives itself in the form of decoders.h. */
#define DEFINE_FILTER(name, format, ...)                                                        \
    static PyObject *name##_all(PyObject *module, PyObject *args)                               \
    {                                                                                           \
        PyObject *chunks, *buffers;                                                               \
        Settings s = {0};                                                                       \
        if (!PyArg_ParseTuple(args, "O!O" format, &PyList_Type, &chunks, &buffers, __VA_ARGS__))  \
            return NULL;                                                                        \
        Packed packed = {{run_packed, finish_packed}, name##_one, s};                           \
        if (buffers == Py_None) return PyBytes_FromStringAndSize((char *)&packed, sizeof packed); \
        return for_each(name##_one, &s, chunks, buffers);                                         \
    }

DEFINE_FILTER(shuffle, "ip", &s.itemsize, &s.shuffle)
DEFINE_FILTER(deflate, "(KKKK)(KK)piid", &s.create, &s.code, &s.destroy, &s.checksum, &s.isal_init,
              &s.isal_deflate, &s.is_gzip, &s.deflater.level, &s.deflater.planes,
              &s.deflater.tolerance)
DEFINE_FILTER(inflate, "(KKK)", &s.create, &s.code, &s.destroy)
DEFINE_FILTER(zstd, "(KKK)i", &s.create, &s.code, &s.destroy, &s.level)
DEFINE_FILTER(unzstd, "(KKK)", &s.create, &s.code, &s.destroy)
DEFINE_FILTER(blosc, "(K)iisii", &s.code, &s.itemsize, &s.level, &s.compressor, &s.shuffle,
              &s.blocksize)
DEFINE_FILTER(unblosc, "(K)", &s.code)
DEFINE_FILTER(unlzf, "(K)", &s.code)
DEFINE_FILTER(unlz4_blocks, "(K)", &s.code)
DEFINE_FILTER(unbitshuffle_lz4, "(K)(K)i", &s.code, &s.transpose, &s.itemsize)
DEFINE_FILTER(unbitshuffle_zstd, "(KKK)(K)i", &s.create, &s.code, &s.destroy, &s.transpose,
              &s.itemsize)

/* Clears the last `dropped` bits of each float's mantissa, rounding ties to even. A float that is
 * subnormal or not finite, or that would overflow, stays as it is. */
#define DEFINE_ROUNDING(width, exponent)                                                        \
    VECTORISED static void round_bits##width(uint##width##_t *cells, size_t count, int dropped) \
    {                                                                                           \
        const uint##width##_t low = ((uint##width##_t)1 << dropped) - 1;                        \
        for (size_t i = 0; i < count; i++) {                                                    \
            uint##width##_t old = cells[i], new = (old + low / 2 + (old >> dropped & 1)) & ~low; \
            bool is_normal = ((old & exponent) != 0) & ((old & exponent) != exponent);          \
            cells[i] = is_normal & ((new & exponent) != exponent) ? new : old;                  \
        }                                                                                       \
    }

DEFINE_ROUNDING(32, UINT32_C(0x7F800000))
DEFINE_ROUNDING(64, UINT64_C(0x7FF0000000000000))

/* Rounds the floats of a contiguous buffer in place. */
static PyObject *round_bits(PyObject *module, PyObject *args)
{
    Py_buffer cells;
    int itemsize, dropped;
    if (!PyArg_ParseTuple(args, "w*ii", &cells, &itemsize, &dropped)) return NULL;
    PyThreadState *thread = cells.len < WORTH_A_RELEASE ? NULL : PyEval_SaveThread();
    if (itemsize == 4) round_bits32(cells.buf, (size_t)cells.len / 4, dropped);
    if (itemsize == 8) round_bits64(cells.buf, (size_t)cells.len / 8, dropped);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&cells);
    Py_RETURN_NONE;
}

#define DEFINE_SEARCH(width)                                                                    \
    VECTORISED static bool holds##width(const uint8_t *cells, size_t size, const void *wanted)  \
    {                                                                                           \
        uint##width##_t cell, value, found = 0;                                                 \
        memcpy(&value, wanted, sizeof value);                                                   \
        _Pragma("GCC unroll 4") for (size_t i = 0; i < size / sizeof cell; i++) {               \
            memcpy(&cell, cells + i * sizeof cell, sizeof cell);                                \
            found |= -(uint##width##_t)(cell == value);                                         \
        }                                                                                       \
        return found;                                                                           \
    }

DEFINE_SEARCH(8)
DEFINE_SEARCH(16)
DEFINE_SEARCH(32)
DEFINE_SEARCH(64)

/* may_hold(cells, value) is false only if no cell of a contiguous buffer has the value's bytes. */
static PyObject *may_hold(PyObject *module, PyObject *args)
{
    enum { STRETCH_BYTES = 65536 }; /* The search ends with the first stretch that has the value. */
    Py_buffer cells, value;
    if (!PyArg_ParseTuple(args, "y*y*", &cells, &value)) return NULL;
    bool (*holds)(const uint8_t *, size_t, const void *) = value.len == 1   ? holds8
                                                           : value.len == 2 ? holds16
                                                           : value.len == 4 ? holds32
                                                           : value.len == 8 ? holds64
                                                                            : NULL;
    bool found = !holds;
    PyThreadState *thread = cells.len < WORTH_A_RELEASE ? NULL : PyEval_SaveThread();
    for (Py_ssize_t at = 0; !found && at < cells.len; at += STRETCH_BYTES) {
        size_t size = (size_t)(cells.len - at < STRETCH_BYTES ? cells.len - at : STRETCH_BYTES);
        found = holds((const uint8_t *)cells.buf + at, size, value.buf);
    }
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&cells);
    PyBuffer_Release(&value);
    return PyBool_FromLong(found);
}

#define FILTER(name) {#name, name##_all, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    {"round_bits", round_bits, METH_VARARGS, NULL},
    {"may_hold", may_hold, METH_VARARGS, NULL},
    FILTER(shuffle), FILTER(deflate), FILTER(inflate), FILTER(blosc), FILTER(unblosc),
    FILTER(zstd), FILTER(unzstd), FILTER(unlzf), FILTER(unlz4_blocks), FILTER(unbitshuffle_lz4),
    FILTER(unbitshuffle_zstd),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }

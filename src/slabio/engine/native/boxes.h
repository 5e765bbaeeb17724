/* Copying a box of cells between strided arrays, and reading one from a file. Needs no GIL. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vectorised.h"

enum { MOST_AXES = 8 };
/* Unwanted bytes up to a page are read over. What passes through a buffer does so in pieces that
 * stay in the core's cache. */
enum { GAP = 4096, PIECE = 256 * 1024 };

/* The steps are the distances in bytes between neighbouring cells, in the target and the source. */
typedef struct {
    int64_t count, to_step, from_step;
} BoxAxis;

typedef struct {
    int ndim, itemsize;
    bool swaps;
    BoxAxis axes[MOST_AXES];
} Box;

typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

/* At least `size` bytes, or NULL. The contents are lost when the buffer grows. */
static uint8_t *reserve(Buffer *buffer, size_t size)
{
    if (!buffer->bytes || buffer->size < size) {
        free(buffer->bytes);
        buffer->bytes = malloc(buffer->size = size + size / 4 + 64);
    }
    return buffer->bytes;
}

/* Drops the axes of one cell, orders the others as the source does, and joins those that abut. */
static void simplify(Box *box)
{
    BoxAxis *axes = box->axes;
    int sorted = 0, joined = 0;
    for (int i = 0; i < box->ndim; i++) {
        BoxAxis axis = axes[i];
        if (axis.count == 1) continue;
        int at = sorted++;
        for (; at && axes[at - 1].from_step < axis.from_step; at--) axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    for (int i = 0; i < sorted; i++) {
        BoxAxis axis = axes[i];
        if (joined && axes[joined - 1].to_step == axis.count * axis.to_step
            && axes[joined - 1].from_step == axis.count * axis.from_step)
            axis.count *= axes[--joined].count;
        axes[joined++] = axis;
    }
    if (!joined) axes[joined++] = (BoxAxis){1, box->itemsize, box->itemsize};
    box->ndim = joined;
}

/* Whether the cells along an axis follow one another, in both arrays. */
static inline bool is_run(const Box *box, const BoxAxis *axis)
{
    return axis->to_step == box->itemsize && axis->from_step == box->itemsize;
}

#define MOVE_CELLS(bits, to_step, from_step, swaps)                                             \
    for (int64_t i = 0; i < row.count; i++) {                                                   \
        uint##bits##_t value;                                                                   \
        memcpy(&value, from + i * (from_step), sizeof value);                                   \
        if (swaps) value = __builtin_bswap##bits(value);                                        \
        memcpy(to + i * (to_step), &value, sizeof value);                                       \
    }

#define MOVE_ROW(bits)                                                                          \
    if (is_run(box, &row) && swaps) MOVE_CELLS(bits, bits / 8, bits / 8, true)                  \
    else MOVE_CELLS(bits, row.to_step, row.from_step, swaps)

/* A row whose cells are swapped, or lie apart. */
VECTORISED static void move_cells(const Box *box, uint8_t *restrict to, const uint8_t *restrict from)
{
    const BoxAxis row = box->axes[box->ndim - 1];
    const bool swaps = box->swaps;
    if (box->itemsize == 8) {
        MOVE_ROW(64)
    } else if (box->itemsize == 4) {
        MOVE_ROW(32)
    } else if (box->itemsize == 2) {
        MOVE_ROW(16)
    } else {
        for (int64_t i = 0; i < row.count; i++)
            memcpy(to + i * row.to_step, from + i * row.from_step, (size_t)box->itemsize);
    }
}

/* Copies the cells along the axes from `first` on. */
static void copy_box(const Box *box, int first, uint8_t *to, const uint8_t *from)
{
    const BoxAxis axis = box->axes[first], *row = &box->axes[box->ndim - 1];
    const size_t run = is_run(box, row) && !box->swaps ? (size_t)(row->count * box->itemsize) : 0;
    if (first == box->ndim - 1) {
        if (run) memcpy(to, from, run);
        else move_cells(box, to, from);
        return;
    }
    for (int64_t i = 0; i < axis.count; i++, to += axis.to_step, from += axis.from_step) {
        if (run && first == box->ndim - 2) memcpy(to, from, run);
        else copy_box(box, first + 1, to, from);
    }
}

static inline bool read_whole(int descriptor, uint8_t *to, int64_t size, int64_t offset)
{
    return to && pread(descriptor, to, (size_t)size, offset) == size;
}

/* The bytes that the cells along the axes from `first` on span, or 0 if they leave a wide gap. */
static int64_t span_of(const Box *box, int first)
{
    int64_t span = box->itemsize;
    for (int i = box->ndim - 1; i >= first; i--) {
        if (box->axes[i].from_step - span > GAP) return 0;
        span += (box->axes[i].count - 1) * box->axes[i].from_step;
    }
    return span;
}

/* Reads the cells along the axes from `first` on, which start at `offset`. */
static bool read_box(const Box *box, int first, uint8_t *to, int descriptor, int64_t offset,
                     Buffer *buffer)
{
    const BoxAxis axis = box->axes[first];
    const bool is_last = first == box->ndim - 1;
    if (is_last && is_run(box, &axis) && !box->swaps)
        return read_whole(descriptor, to, axis.count * box->itemsize, offset);
    const int64_t inner = span_of(box, first + 1);
    const bool is_close = inner && axis.from_step - inner <= GAP;
    if (!is_last && (!is_close || inner > PIECE)) {
        for (int64_t i = 0; i < axis.count; i++)
            if (!read_box(box, first + 1, to + i * axis.to_step, descriptor,
                          offset + i * axis.from_step, buffer))
                return false;
        return true;
    }
    Box piece = *box;
    const int64_t most = is_close && axis.from_step ? PIECE / axis.from_step + 1 : 1;
    for (int64_t i = 0; i < axis.count; i += most) {
        int64_t count = piece.axes[first].count = axis.count - i < most ? axis.count - i : most;
        int64_t size = (count - 1) * axis.from_step + inner;
        uint8_t *bytes = reserve(buffer, (size_t)size);
        if (!read_whole(descriptor, bytes, size, offset + i * axis.from_step)) return false;
        copy_box(&piece, first, to + i * axis.to_step, bytes);
    }
    return true;
}

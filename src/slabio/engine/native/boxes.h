/* Copying a box of cells between strided arrays, and reading one from a file. Needs no GIL. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vectorised.h"

#define LEAST(a, b) ((a) < (b) ? (a) : (b))

enum { MOST_AXES = 8 };
/* Unwanted bytes up to a page are read over. What passes through a buffer does so in pieces that
 * stay in the core's cache. */
enum { GAP = 4096, PIECE = 256 * 1024 };
enum { CACHE_LINE = 64, SHORT_ROW = 2048, BYTES_AHEAD = 2048, CELLS_AHEAD = 64 };
/* A transposing copy goes by squares of one cache line a side, in bands of so many columns. */
enum { BAND = 256 };

/* The steps are the distances in bytes between neighbouring cells, in the target and the source.
 * `places` and `picks` list the cells of each, in steps, unless these follow one another. */
typedef struct {
    int64_t count, to_step, from_step;
    const int64_t *places, *picks;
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
static inline uint8_t *reserve(Buffer *buffer, size_t size)
{
    if (!buffer->bytes || buffer->size < size) {
        free(buffer->bytes);
        buffer->bytes = malloc(buffer->size = size + size / 4 + 64);
    }
    return buffer->bytes;
}

#define TO(axis, i) (((axis).places ? (axis).places[i] : (i)) * (axis).to_step)
#define FROM(axis, i) (((axis).picks ? (axis).picks[i] : (i)) * (axis).from_step)
#define IS_LISTED(axis) ((axis).places || (axis).picks)

/* An axis along which the source is broadcast counts as its slowest. */
static inline int64_t slowness(const BoxAxis *axis)
{
    return axis->from_step ? llabs(axis->from_step) : INT64_MAX;
}

/* Drops the axes of one cell, orders the others as the source does, and joins those that abut. */
static void simplify(Box *box)
{
    BoxAxis *axes = box->axes;
    int sorted = 0, joined = 0;
    for (int i = 0; i < box->ndim; i++) {
        BoxAxis axis = axes[i];
        if (axis.count == 1 && !IS_LISTED(axis)) continue;
        int at = sorted++;
        for (; at && slowness(&axes[at - 1]) < slowness(&axis); at--) axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    for (int i = 0; i < sorted; i++) {
        BoxAxis axis = axes[i];
        if (joined && !IS_LISTED(axis) && !IS_LISTED(axes[joined - 1])
            && axes[joined - 1].to_step == axis.count * axis.to_step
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
    return axis->to_step == box->itemsize && axis->from_step == box->itemsize && !IS_LISTED(*axis);
}

#define MOVE(bits, to_offset, from_offset, swaps)                                               \
    {                                                                                           \
        uint##bits##_t value;                                                                   \
        memcpy(&value, from + (from_offset), sizeof value);                                     \
        if (swaps) value = __builtin_bswap##bits(value);                                        \
        memcpy(to + (to_offset), &value, sizeof value);                                         \
    }

#define MOVE_ROW(bits)                                                                          \
    if (is_run(box, &row) && swaps)                                                             \
        for (int64_t i = 0; i < row.count; i++) MOVE(bits, i * (bits / 8), i * (bits / 8), true) \
    else if (!IS_LISTED(row))                                                                   \
        for (int64_t i = 0; i < row.count; i++)                                                 \
            MOVE(bits, i * row.to_step, i * row.from_step, swaps)                               \
    else                                                                                        \
        for (int64_t i = 0; i < row.count; i++) {                                               \
            const int64_t later = LEAST(i + CELLS_AHEAD, row.count - 1);                        \
            __builtin_prefetch(to + TO(row, later), 1);                                         \
            __builtin_prefetch(from + FROM(row, later));                                        \
            MOVE(bits, TO(row, i), FROM(row, i), swaps)                                         \
        }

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
            memcpy(to + TO(row, i), from + FROM(row, i), (size_t)box->itemsize);
    }
}

/* Rows that are runs of `bytes`. The processor does not foresee the jumps between short ones, and
 * would wait for memory at the start of each, so those that have gaps are asked for early. */
static void copy_runs(const BoxAxis rows, int64_t bytes, uint8_t *to, const uint8_t *from)
{
    const int64_t ahead = CACHE_LINE <= bytes && bytes <= SHORT_ROW ? 1 + BYTES_AHEAD / bytes : 0;
    const bool are_apart[] = {rows.places || rows.to_step != bytes,
                              rows.picks || rows.from_step != bytes};
    for (int64_t i = -ahead; i < rows.count; i++) {
        for (int side = 0; ahead && side < 2 && i + ahead < rows.count; side++) {
            if (!are_apart[side]) continue;
            const uint8_t *row = side ? from + FROM(rows, i + ahead) : to + TO(rows, i + ahead);
            for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(row + at);
            __builtin_prefetch(row + bytes - 1);
        }
        if (i >= 0) memcpy(to + TO(rows, i), from + FROM(rows, i), (size_t)bytes);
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

VECTORISED static void transpose_square(uint8_t *to, int64_t to_step, const uint8_t *from,
                                        int64_t from_step, int64_t size, bool swap)
{
    if (size == 8) TRANSPOSE_SQUARE(64)
    else TRANSPOSE_SQUARE(32)
}

/* Whether the target is contiguous along `columns`, and the source along the last axis. */
static bool is_transposed(const Box *box, const BoxAxis *columns)
{
    const BoxAxis *rows = &box->axes[box->ndim - 1];
    const int size = box->itemsize;
    return (size == 4 || size == 8) && columns->to_step == size && rows->from_step == size
           && !IS_LISTED(*columns) && !IS_LISTED(*rows)
           && LEAST(rows->count, columns->count) * size >= CACHE_LINE;
}

/* The last square along each axis overlaps the one before, so all squares are whole. The lines of
 * the square below are asked for early. */
static void transpose_plane(const Box *box, uint8_t *to, const uint8_t *from)
{
    const BoxAxis columns = box->axes[box->ndim - 2], rows = box->axes[box->ndim - 1];
    const int64_t size = box->itemsize, side = CACHE_LINE / size;
    for (int64_t band = 0; band < columns.count; band += BAND)
        for (int64_t row = 0; row < rows.count; row += side)
            for (int64_t column = band; column < LEAST(band + BAND, columns.count); column += side) {
                int64_t i = LEAST(row, rows.count - side), j = LEAST(column, columns.count - side);
                uint8_t *place = to + i * rows.to_step + j * size;
                const uint8_t *pick = from + i * size + j * columns.from_step;
                for (int64_t k = 0; k < side && i + 2 * side <= rows.count; k++) {
                    __builtin_prefetch(pick + CACHE_LINE + k * columns.from_step, 0, 2);
                    __builtin_prefetch(place + (side + k) * rows.to_step, 1, 2);
                }
                transpose_square(place, rows.to_step, pick, columns.from_step, size, box->swaps);
            }
}

/* Copies the cells along the axes from `first` on. */
static void copy_box(const Box *box, int first, uint8_t *to, const uint8_t *from)
{
    const BoxAxis axis = box->axes[first], *row = &box->axes[box->ndim - 1];
    const int64_t run = is_run(box, row) && !box->swaps ? row->count * box->itemsize : 0;
    const int axes = box->ndim - first;
    if (axes == 1 && run) memcpy(to, from, (size_t)run);
    else if (axes == 1) move_cells(box, to, from);
    else if (axes == 2 && run) copy_runs(axis, run, to, from);
    else if (axes == 2 && is_transposed(box, &axis)) transpose_plane(box, to, from);
    else
        for (int64_t i = 0; i < axis.count; i++)
            copy_box(box, first + 1, to + TO(axis, i), from + FROM(axis, i));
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
static inline bool read_box(const Box *box, int first, uint8_t *to, int descriptor, int64_t offset,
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
        int64_t count = piece.axes[first].count = LEAST(axis.count - i, most);
        int64_t size = (count - 1) * axis.from_step + inner;
        uint8_t *bytes = reserve(buffer, (size_t)size);
        if (!read_whole(descriptor, bytes, size, offset + i * axis.from_step)) return false;
        copy_box(&piece, first, to + i * axis.to_step, bytes);
    }
    return true;
}

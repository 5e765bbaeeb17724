/* Spell rows of numbers with the fewest digits that read back exactly, as polars spells them.
 *
 * The digits come from the method of R. Giulietti's "The Schubfach way to render doubles".
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A cell takes at most CELL bytes, but copies of fixed size may reach SLACK bytes further. */
enum { MIN_POWER = -292, MAX_POWER = 324, CELL = 25, SLACK = 64, PLACES = 24, BATCH = 32 };

static const uint64_t ZEROS = 0x3030303030303030;

typedef struct {
    uint64_t high, low;
} Power; /* The leading 128 bits of a power of ten, rounded up. */

typedef struct {
    int fraction_bits, exponent_bits;
    int first_point, last_point; /* The places of the decimal mark that need no exponent. */
} Kind;

static const Kind DOUBLE = {52, 11, -4, 16}, SINGLE = {23, 8, -5, 13};

/* The integer part of a product, made odd if a fraction was cut off. */
static inline uint64_t scale_to_odd(Power power, uint64_t number)
{
    uint64_t carry = ((unsigned __int128)power.low * number) >> 64;
    uint64_t whole = ((unsigned __int128)power.high * number) >> 64;
    uint64_t fraction = power.high * number + carry;
    return (whole + (fraction < carry)) | (fraction > 1);
}

/* Find digits × 10^power nearest to significand × 2^exponent, among the shortest that round to it.
 * At a power of two, the gap to the neighbour below is `narrow`. */
static inline uint64_t shortest(uint64_t significand, int exponent, bool narrow,
                                const Power *powers, int *power)
{
    /* These fractions are log10(2), log10(4/3) and log2(10). */
    *power = (exponent * 1262611 - narrow * 524031) >> 22;
    int shift = exponent + ((-*power * 1741647) >> 19) + 1;
    Power scale = powers[-*power - MIN_POWER];
    /* The value and the ends of its rounding interval, in quarters of the last digit. */
    uint64_t quarters = 4 * significand, open = significand & 1;
    uint64_t low = scale_to_odd(scale, (quarters - 2 + narrow) << shift) + open;
    uint64_t value = scale_to_odd(scale, quarters << shift);
    uint64_t high = scale_to_odd(scale, (quarters + 2) << shift) - open;

    uint64_t units = value / 4, tens = units / 10 * 10;
    bool below = low <= 4 * units, above = 4 * units + 4 <= high;
    bool nearer_above = value + (units & 1) > 4 * units + 2;
    uint64_t fine = units + (above & (!below | nearer_above));
    below = low <= 4 * tens, above = 4 * tens + 40 <= high;
    uint64_t coarse = tens + 10 * above, use_coarse = -(uint64_t)((below != above) & (units >= 10));
    return (coarse & use_coarse) | (fine & ~use_coarse);
}

/* The digit values of each number below 10^4, the first in the lowest byte. */
static uint32_t fours[10000];

static void fill_fours(void)
{
    for (uint32_t n = 0; n < 10000; n++)
        fours[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
}

/* The same for a number below 10^8. */
static inline uint64_t spread(uint32_t number)
{
    return fours[number / 10000] | (uint64_t)fours[number % 10000] << 32;
}

/* Write a positive number into PLACES places; tell where its nonzero digits start and stop. */
static inline void spell(uint64_t number, char *places, int *start, int *stop)
{
    uint64_t upper = number / 100000000;
    uint64_t top = upper / 100000000;
    uint64_t words[] = {(uint64_t)fours[top] << 32, spread(upper % 100000000),
                        spread(number % 100000000)};
    uint64_t first = words[0] ? words[0] : words[1] ? words[1] : words[2];
    uint64_t last = words[2] ? words[2] : words[1] ? words[1] : words[0];
    *start = 8 * (!top + !upper) + __builtin_ctzll(first) / 8;
    *stop = (words[2] ? 24 : words[1] ? 16 : 8) - __builtin_clzll(last) / 8;
    for (int i = 0; i < 3; i++) {
        uint64_t text = words[i] + ZEROS;
        memcpy(places + 8 * i, &text, 8);
    }
}

static inline char *write_unsigned(char *p, uint64_t number)
{
    if (number < 100000000) {
        uint64_t word = spread(number);
        int skipped = __builtin_ctzll(word | (uint64_t)1 << 56) / 8;
        word = (word + ZEROS) >> 8 * skipped;
        memcpy(p, &word, 8);
        return p + 8 - skipped;
    }
    char places[2 * PLACES] = {0};
    int start, stop;
    spell(number, places, &start, &stop);
    memcpy(p, places + start, PLACES);
    return p + PLACES - start;
}

/* A float on its way to text. */
typedef struct {
    uint64_t digits; /* 0 for zero, infinity and NaN. */
    int power, start, stop;
    char places[3 * PLACES]; /* Zeros follow the digits, and pad whole numbers. */
} Real;

static inline void find_digits(uint64_t bits, Kind kind, const Power *powers, Real *real)
{
    uint64_t leading = (uint64_t)1 << kind.fraction_bits, fraction = bits & (leading - 1);
    int most = (1 << kind.exponent_bits) - 1, biased = (bits >> kind.fraction_bits) & most;
    int exponent = (biased ? biased : 1) - most / 2 - kind.fraction_bits;
    real->digits = 0;
    if (biased != most && (biased || fraction))
        real->digits = shortest(biased ? leading | fraction : fraction, exponent,
                                !fraction && biased > 1, powers, &real->power);
}

static inline char *write_real(char *p, uint64_t bits, Kind kind, char mark, Real *real)
{
    bool is_nan = !real->digits && bits << (64 - kind.fraction_bits);
    *p = '-';
    p += (bits >> (kind.fraction_bits + kind.exponent_bits)) & !is_nan;
    if (!real->digits) {
        const char zero[] = {'0', mark, '0'};
        memcpy(p, is_nan ? "NaN" : (bits >> kind.fraction_bits) & 1 ? "inf" : zero, 3);
        return p + 3;
    }
    const char *first = real->places + real->start;
    int count = real->stop - real->start, point = PLACES - real->start + real->power;
    if (point < kind.first_point || point > kind.last_point) {
        p[0] = *first, p[1] = mark;
        memcpy(p + 2, first + 1, 16);
        p += count + (count > 1);
        *p++ = 'e';
        *p++ = point > 0 ? '+' : '-';
        return write_unsigned(p, point > 0 ? point - 1 : 1 - point);
    }
    /* A fraction takes its leading zeros from the places before its first digit. */
    int whole = point > 0 ? point : 1, decimals = count > point ? count - point : 1;
    memcpy(p, first + point - whole, 16);
    p[whole] = mark;
    memcpy(p + whole + 1, first + point, PLACES);
    return p + whole + 1 + decimals;
}

typedef struct {
    Py_ssize_t width, column;
    char sep, mark;
} Row;

static inline char end_cell(Row *row)
{
    row->column = row->column + 1 < row->width ? row->column + 1 : 0;
    return row->column ? row->sep : '\n';
}

static inline uint64_t bits_at(const void *values, Py_ssize_t i, Kind kind)
{
    return kind.fraction_bits < 32 ? ((const uint32_t *)values)[i] : ((const uint64_t *)values)[i];
}

/* Each step runs over a batch: its values are independent, so the processor overlaps them. */
static inline __attribute__((always_inline)) char *
write_reals(char *p, const void *values, Py_ssize_t count, Kind kind, Row row, const Power *powers)
{
    Real batch[BATCH];
    memset(batch, '0', sizeof batch);
    for (Py_ssize_t done = 0; done < count; done += BATCH) {
        int size = count - done < BATCH ? (int)(count - done) : BATCH;
        for (int i = 0; i < size; i++)
            find_digits(bits_at(values, done + i, kind), kind, powers, batch + i);
        for (Real *real = batch; real < batch + size; real++)
            if (real->digits) spell(real->digits, real->places, &real->start, &real->stop);
        for (int i = 0; i < size; i++) {
            p = write_real(p, bits_at(values, done + i, kind), kind, row.mark, batch + i);
            *p++ = end_cell(&row);
        }
    }
    return p;
}

static char *write_rows(char *p, const void *values, Py_ssize_t count, int type, Row row,
                        const Power *powers)
{
    if (type == 'f') return write_reals(p, values, count, SINGLE, row, powers);
    if (type == 'd') return write_reals(p, values, count, DOUBLE, row, powers);
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t bits = ((const uint64_t *)values)[i], negative = type == 'i' ? bits >> 63 : 0;
        *p = '-';
        p = write_unsigned(p + negative, (bits ^ -negative) + negative);
        *p++ = end_cell(&row);
    }
    return p;
}

/* The type is 'f' for float32, 'd' for float64, 'i' for int64 or 'u' for uint64. */
PyObject *slabio_render(PyObject *self, PyObject *args)
{
    Py_buffer values, powers, out;
    int type, sep, mark;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*CnCCy*w*", &values, &type, &width, &sep, &mark, &powers, &out))
        return NULL;
    if (!fours[1]) fill_fours(); /* The interpreter's lock is still held. */
    Py_ssize_t count = values.len / (type == 'f' ? 4 : 8), size = -1;
    if (powers.len == sizeof(Power) * (MAX_POWER - MIN_POWER + 1)
        && out.len >= count * CELL + SLACK) {
        Py_BEGIN_ALLOW_THREADS
        char *text = out.buf;
        Row row = {width, 0, sep, mark};
        size = write_rows(text, values.buf, count, type, row, powers.buf) - text;
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&powers);
    PyBuffer_Release(&out);
    return size < 0 ? PyErr_Format(PyExc_ValueError, "a buffer has the wrong size")
                    : PyLong_FromSsize_t(size);
}

/* Format rows of numbers, with fixed decimals or with the fewest digits that read back exactly.
 *
 * The text is that of `RowFormat` in writer.py. The shortest digits come from
 * the method of R. Giulietti's "The Schubfach way to render doubles".
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "../../engine/native/vectorised.h"

/* A field takes at most FIELD bytes, but copies of fixed size may reach OVERRUN bytes further. */
enum { MIN_POWER = -292, MAX_POWER = 324, FIELD = 25, OVERRUN = 64, BATCH = 64 };

/* A float's digits are padded with zeros to DIGITS, and right-aligned in PLACES bytes. */
enum { DIGITS = 17, PLACES = 24 };

static const uint64_t ZEROS = 0x3030303030303030, E8 = 100000000, E16 = 10000000000000000;

#define INLINE static inline __attribute__((always_inline))

typedef struct {
    uint64_t high, low;
} Power; /* The leading 128 bits of a power of ten, rounded up. */

typedef struct {
    int fraction_bits, exponent_bits;
    int first_point, last_point; /* The places of the decimal mark that need no exponent. */
} Kind;

static const Kind DOUBLE = {52, 11, -4, 16}, SINGLE = {23, 8, -5, 13};

typedef struct {
    uint64_t digits;
    int power;
} Decimal;

typedef struct {
    uint64_t whole, fraction;
} Product;

INLINE Product multiply(Power power, uint64_t number)
{
    unsigned __int128 product = (unsigned __int128)power.high * number;
    product += (uint64_t)(((unsigned __int128)power.low * number) >> 64);
    return (Product){product >> 64, product};
}

/* The integer part, made odd if a fraction was cut off. */
INLINE uint64_t to_odd(Product product) { return product.whole | (product.fraction > 1); }

/* Multiplying by `factor` after a `shift` turns units of 2^exponent into units of 10^power. */
typedef struct {
    Power factor;
    int shift, power;
} Scale;

INLINE Scale scale_for(int exponent, bool narrow, const Power *powers)
{
    /* These fractions are log10(2), log10(4/3) and log2(10). */
    int power = (exponent * 1262611 - narrow * 524031) >> 22;
    return (Scale){powers[-power - MIN_POWER], exponent + ((-power * 1741647) >> 19) + 1, power};
}

/* The decimal nearest to significand × 2^exponent, among the shortest that round to it.
 * At a power of two, the gap to the neighbour below is `narrow`. */
static Decimal shortest(uint64_t significand, int exponent, bool narrow, const Power *powers)
{
    Scale scale = scale_for(exponent, narrow, powers);
    /* The value and the ends of its rounding interval, in quarters of the last digit. */
    uint64_t quarters = 4 * significand, open = significand & 1;
    uint64_t low = to_odd(multiply(scale.factor, (quarters - 2 + narrow) << scale.shift)) + open;
    uint64_t value = to_odd(multiply(scale.factor, quarters << scale.shift));
    uint64_t high = to_odd(multiply(scale.factor, (quarters + 2) << scale.shift)) - open;

    uint64_t units = value / 4, tens = units / 10 * 10;
    bool below = low <= 4 * tens, above = 4 * tens + 40 <= high;
    if (below != above && units >= 10) return (Decimal){tens + 10 * above, scale.power};
    below = low <= 4 * units, above = 4 * units + 4 <= high;
    bool nearer_above = value + (units & 1) > 4 * units + 2;
    return (Decimal){units + (above & (!below | nearer_above)), scale.power};
}

/* Like `shortest`, for a normal float that is no power of two, with one product in place of three.
 * The interval's ends are only estimated, so this fails where one is too close to a ten. */
INLINE bool shortest_quickly(uint64_t significand, int exponent, const Power *powers, Decimal *out)
{
    Scale scale = scale_for(exponent, false, powers);
    Product value = multiply(scale.factor, 4 * significand << scale.shift);
    uint64_t tens = value.whole / 40 * 10;
    /* Distances in quarters, with 57 bits of fraction. Each is off by less than 2 in the last. */
    int64_t past_ten = (value.whole - 4 * tens) << 57 | value.fraction >> 7;
    int64_t reach = scale.factor.high >> (6 - scale.shift);
    int64_t short_of_below = past_ten - reach, short_of_above = (40LL << 57) - past_ten - reach;
    /* The interval is at least a unit wide, so it holds the nearest one. Ties go to the even. */
    uint64_t fine = (to_odd(value) + 1 + (value.whole >> 2 & 1)) / 4;
    uint64_t coarse = tens + (short_of_above < 0 ? 10 : 0);
    uint64_t use_coarse = (short_of_below | short_of_above) >> 63;
    *out = (Decimal){fine ^ ((fine ^ coarse) & use_coarse), scale.power};
    return (uint64_t)(short_of_below + 4) > 8 && (uint64_t)(short_of_above + 4) > 8;
}

/* The shortest decimal of any float, padded to DIGITS digits; 0 for zero, infinity and NaN. */
static Decimal any_decimal(uint64_t fraction, int biased, Kind kind, const Power *powers)
{
    int most = (1 << kind.exponent_bits) - 1;
    if (biased == most || !(biased || fraction)) return (Decimal){0, 1 - DIGITS};
    int exponent = (biased ? biased : 1) - most / 2 - kind.fraction_bits;
    uint64_t significand = fraction | (uint64_t)(biased > 0) << kind.fraction_bits;
    Decimal found = shortest(significand, exponent, !fraction && biased > 1, powers);
    if (found.digits < 10 * E8) found.digits *= E8, found.power -= 8;
    while (found.digits < E16) found.digits *= 10, found.power--;
    return found;
}

INLINE Decimal decimal_of(uint64_t bits, Kind kind, const Power *powers)
{
    uint64_t leading = (uint64_t)1 << kind.fraction_bits, fraction = bits & (leading - 1);
    int most = (1 << kind.exponent_bits) - 1, biased = (bits >> kind.fraction_bits) & most;
    int exponent = biased - most / 2 - kind.fraction_bits;
    Decimal found;
    if (__builtin_expect(!fraction || !biased || biased == most
                             || !shortest_quickly(leading | fraction, exponent, powers, &found), 0))
        return any_decimal(fraction, biased, kind, powers);
    /* A double now has 16 or 17 digits, and a single 7 to 9. */
    bool is_single = kind.fraction_bits < 32;
    if (is_single) found.digits *= E8, found.power -= 8;
    for (int i = 0; i <= is_single; i++) {
        bool is_short = found.digits < E16;
        found.digits *= 1 + 9 * is_short, found.power -= is_short;
    }
    return found;
}

/* The digit values of each number below 10^4, the first in the lowest byte. */
static uint32_t fours[10000];

static void fill_fours(void)
{
    for (uint32_t n = 0; n < 10000; n++)
        fours[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
}

/* The eight digit values of a number below 10^8, the first in the lowest byte. */
static inline uint64_t spread(uint32_t number)
{
    return fours[number / 10000] | (uint64_t)fours[number % 10000] << 32;
}

/* Write a number below 10^8. */
static inline char *write_small(char *p, uint32_t number)
{
    uint64_t word = spread(number);
    int skipped = __builtin_ctzll(word | (uint64_t)1 << 56) / 8;
    word = (word + ZEROS) >> 8 * skipped;
    memcpy(p, &word, 8);
    return p + 8 - skipped;
}

static inline char *write_eight(char *p, uint32_t number)
{
    uint64_t word = spread(number) + ZEROS;
    memcpy(p, &word, 8);
    return p + 8;
}

static inline char *write_unsigned(char *p, uint64_t number)
{
    if (number < E8) return write_small(p, number);
    if (number < E16) p = write_small(p, number / E8);
    else p = write_eight(write_small(p, number / E16), number / E8 % E8);
    return write_eight(p, number % E8);
}

/* Write each number below 10^8 as eight ASCII digits, by splitting it into halves three times. */
INLINE void digits_of_batch(const uint32_t *restrict eights, uint16_t *restrict text)
{
    enum { COUNT = BATCH * PLACES / 8 };
    uint16_t quads[2 * COUNT], pairs[4 * COUNT];
    for (int i = 0; i < COUNT; i++)
        quads[2 * i] = eights[i] / 10000, quads[2 * i + 1] = eights[i] % 10000;
    for (int i = 0; i < 2 * COUNT; i++)
        pairs[2 * i] = quads[i] / 100, pairs[2 * i + 1] = quads[i] % 100;
    for (int i = 0; i < 4 * COUNT; i++) text[i] = pairs[i] / 10 + (pairs[i] % 10 << 8) + 0x3030;
}

/* How many digits are left without the zeros on the right; at least one. */
INLINE int count_digits(const char *first)
{
    uint64_t middle, last;
    memcpy(&middle, first + 1, 8);
    memcpy(&last, first + 9, 8);
    middle ^= ZEROS, last ^= ZEROS;
    /* A digit's value leaves its byte's upper bits free, so the shift loses none. */
    int zeros = (__builtin_clzll((last ? last : middle) << 1 | 1) + 1) / 8;
    return (last ? DIGITS : DIGITS - 8) - zeros;
}

/* Write a float whose digits start at `first`; `point` of them come before the decimal mark. */
INLINE char *write_real(char *p, uint64_t bits, Kind kind, char mark, const char *first, int point)
{
    uint64_t sign = (uint64_t)1 << (kind.fraction_bits + kind.exponent_bits);
    uint64_t infinity = sign - ((uint64_t)1 << kind.fraction_bits), size = bits & (sign - 1);
    if (size > infinity) return (char *)memcpy(p, "NaN", 3) + 3;
    *p = '-';
    p += bits >= sign;
    if (size == infinity) return (char *)memcpy(p, "inf", 3) + 3;
    int count = count_digits(first);
    if (point < kind.first_point || point > kind.last_point) {
        p[0] = *first, p[1] = mark;
        memcpy(p + 2, first + 1, 16);
        p += count + (count > 1);
        *p++ = 'e';
        *p++ = point > 0 ? '+' : '-';
        return write_small(p, point > 0 ? point - 1 : 1 - point);
    }
    /* A fraction takes its leading zeros from the places before its first digit. */
    int whole = point > 0 ? point : 1, decimals = count - point > 0 ? count - point : 1;
    memcpy(p, first + point - whole, 16);
    p[whole] = mark;
    memcpy(p + whole + 1, first + point, PLACES);
    return p + whole + 1 + decimals;
}

typedef struct {
    Py_ssize_t width, column;
    char sep, mark;
} Row;

static inline char end_field(Row *row)
{
    row->column = row->column + 1 < row->width ? row->column + 1 : 0;
    return row->column ? row->sep : '\n';
}

static inline uint64_t bits_at(const void *values, Py_ssize_t i, Kind kind)
{
    return kind.fraction_bits < 32 ? ((const uint32_t *)values)[i] : ((const uint64_t *)values)[i];
}

/* Each step runs over a batch: its values are independent, so the processor overlaps them. */
INLINE char *write_reals(char *p, const void *values, Py_ssize_t count, Kind kind, Row row,
                         const Power *powers)
{
    uint32_t eights[BATCH * PLACES / 8] = {0};
    uint16_t text[(BATCH + 1) * PLACES / 2] = {0}; /* Copies of fixed size read past the last. */
    int points[BATCH];
    for (Py_ssize_t done = 0; done < count; done += BATCH) {
        int size = count - done < BATCH ? (int)(count - done) : BATCH;
        Decimal found[BATCH];
        for (int i = 0; i < size; i++)
            found[i] = decimal_of(bits_at(values, done + i, kind), kind, powers);
        for (int i = 0; i < size; i++) {
            uint32_t upper = found[i].digits / E8;
            eights[3 * i] = upper / E8, eights[3 * i + 1] = upper % E8;
            eights[3 * i + 2] = found[i].digits % E8;
            points[i] = found[i].power + DIGITS;
        }
        digits_of_batch(eights, text);
        const char *first = (const char *)text + PLACES - DIGITS;
        for (int i = 0; i < size; i++, first += PLACES) {
            p = write_real(p, bits_at(values, done + i, kind), kind, row.mark, first, points[i]);
            *p++ = end_field(&row);
        }
    }
    return p;
}

/* Write floats rounded to `decimals` places, ties to even. Return NULL if one is too long. */
static char *write_fixed(char *p, const void *values, Py_ssize_t count, int type, Row row,
                         int decimals)
{
    if (decimals > 18) return NULL;
    uint64_t scale = 1;
    for (int i = 0; i < decimals; i++) scale *= 10;
    for (Py_ssize_t i = 0; i < count; i++) {
        double value = type == 'f' ? ((const float *)values)[i] : ((const double *)values)[i];
        uint64_t bits;
        memcpy(&bits, &value, 8);
        int biased = bits >> 52 & 2047, shift = 1075 - biased;
        if (biased == 2047) {
            const char *word = bits << 12 ? "NaN" : bits >> 63 ? "-inf" : "inf";
            p = (char *)memcpy(p, word, 4) + strlen(word);
        } else {
            if (shift < 1) return NULL;
            if (shift > 120) shift = 120; /* Such a value rounds to zero either way. */
            unsigned __int128 one = 1, scaled = (bits << 12 >> 12 | 1ULL << 52) * one * scale;
            scaled = (scaled + (one << (shift - 1)) - 1 + (scaled >> shift & 1)) >> shift;
            if (scaled >> 63) return NULL;
            *p = '-';
            p = write_unsigned(p + (bits >> 63), (uint64_t)scaled / scale);
            if (decimals) {
                /* A leading 1 keeps the fraction's zeros, and the mark overwrites it. */
                char *mark = p;
                p = write_unsigned(p, (uint64_t)scaled % scale + scale);
                *mark = row.mark;
            }
        }
        *p++ = end_field(&row);
    }
    return p;
}

VECTORISED static char *write_rows(char *p, const void *values, Py_ssize_t count, int type, Row row,
                                   const Power *powers)
{
    if (type == 'f') return write_reals(p, values, count, SINGLE, row, powers);
    if (type == 'd') return write_reals(p, values, count, DOUBLE, row, powers);
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t bits = ((const uint64_t *)values)[i], negative = type == 'i' ? bits >> 63 : 0;
        *p = '-';
        p = write_unsigned(p + negative, (bits ^ -negative) + negative);
        *p++ = end_field(&row);
    }
    return p;
}

/* The type is 'f' for float32, 'd' for float64, 'i' for int64 or 'u' for uint64.
 * Return the length of the text, or None if a field is too long. */
PyObject *slabio_format(PyObject *self, PyObject *args)
{
    Py_buffer values, powers, out;
    int type, sep, mark, decimals;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*CnCCiy*w*", &values, &type, &width, &sep, &mark, &decimals,
                          &powers, &out))
        return NULL;
    if (!fours[1]) fill_fours(); /* The GIL is still held. */
    Py_ssize_t count = values.len / (type == 'f' ? 4 : 8), size = -1;
    if (powers.len == sizeof(Power) * (MAX_POWER - MIN_POWER + 1)
        && out.len >= count * FIELD + OVERRUN) {
        Py_BEGIN_ALLOW_THREADS
        char *text = out.buf;
        Row row = {width, 0, sep, mark};
        char *end = decimals >= 0 && (type == 'f' || type == 'd')
                        ? write_fixed(text, values.buf, count, type, row, decimals)
                        : write_rows(text, values.buf, count, type, row, powers.buf);
        if (end) size = end - text;
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&powers);
    PyBuffer_Release(&out);
    return size < 0 ? Py_BuildValue("") : PyLong_FromSsize_t(size);
}

/* Put a label and a separator before each line of the text, and return the new length. The labels
 * are padded with zeros to `width` bytes, and `out` has room for all of them. */
PyObject *slabio_label(PyObject *self, PyObject *args)
{
    Py_buffer text, labels, out;
    Py_ssize_t width;
    int sep;
    if (!PyArg_ParseTuple(args, "y*y*nCw*", &text, &labels, &width, &sep, &out)) return NULL;
    const char *line = text.buf, *end = line + text.len, *label = labels.buf;
    char *p = out.buf;
    Py_ssize_t rows = width > 0 ? labels.len / width : 0;
    Py_BEGIN_ALLOW_THREADS
    for (rows *= out.len >= text.len + labels.len + rows; rows--; label += width) {
        const char *stop = memchr(line, '\n', end - line);
        size_t length = stop ? stop + 1 - line : end - line;
        p = (char *)memcpy(p, label, width) + strnlen(label, width);
        *p++ = sep;
        p = (char *)memcpy(p, line, length) + length;
        line += length;
    }
    Py_END_ALLOW_THREADS
    Py_ssize_t size = p - (char *)out.buf;
    PyBuffer_Release(&text);
    PyBuffer_Release(&labels);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(size);
}

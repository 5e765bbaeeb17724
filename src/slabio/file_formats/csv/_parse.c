/* Count and parse the commonest rows of numbers in one pass, without the GIL.
 *
 * This module is optional. It gives up at anything unusual, and the general code, which alone
 * decides what is an error, takes over. Text must end with a line feed: no loop reads past one.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../engine/native/vectorised.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "digits are packed into words with the lowest byte first"
#endif

enum { MIN_POWER = -342, MAX_POWER = 308, EXACT_DIGITS = 19, LONGEST_NUMBER = 400 };

typedef const unsigned char *Text;

typedef struct {
    Text end;
    unsigned char sep, decimal, blank; /* `blank` is a tab, unless tabs separate. */
    bool integers;
    const uint64_t *powers; /* The leading 64 bits of each power of ten. */
} Syntax;

typedef union {
    double real;
    int64_t integer;
    uint64_t bits;
} Value;

static inline bool is_digit(unsigned char c) { return (unsigned char)(c - '0') < 10; }

static inline Text skip_padding(Text p, const Syntax *syntax)
{
    while (*p == ' ' || *p == syntax->blank) p++;
    return p;
}

static inline bool is_line_end(Text p) { return *p == '\n' || (*p == '\r' && p[1] == '\n'); }

/* Combine eight digit values, the first in the lowest byte, into a number. */
static inline uint32_t eight_digits(uint64_t word)
{
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
    return (uint32_t)(word * 10000 + (word >> 32));
}

/* Append digits to `*number`, modulo 2^64. */
static inline Text read_digits(Text p, Text end, uint64_t *number)
{
    uint64_t n = *number;
    static const uint32_t scale[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    /* Eight bytes at a time, which avoids a mispredicted branch for each number. */
    for (; end - p >= 8; p += 8) {
        uint64_t word;
        memcpy(&word, p, 8);
        word ^= 0x3030303030303030;
        uint64_t others = (word | (word + 0x0606060606060606)) & 0xF0F0F0F0F0F0F0F0;
        if (others) {
            int count = __builtin_ctzll(others) / 8;
            *number = n * scale[count] + eight_digits(word << (63 - 8 * count) << 1);
            return p + count;
        }
        n = n * scale[8] + eight_digits(word);
    }
    for (; is_digit(*p); p++) n = n * 10 + (*p - '0');
    *number = n;
    return p;
}

/* Round digits × 10^power to the nearest double, if 64 bits of the power leave no doubt. */
static inline bool scale_quickly(uint64_t digits, int power, const uint64_t *powers, Value *value)
{
    if (!digits) {
        value->real = 0;
        return true;
    }
    if (power < MIN_POWER || power > MAX_POWER) return false;
    int zeros = __builtin_clzll(digits);
    /* The true product lies in [top, top + 2), since both steps truncate by less than 1. */
    uint64_t top = ((unsigned __int128)(digits << zeros) * powers[power - MIN_POWER]) >> 64;
    int extra_bits = 10 + (int)(top >> 63);
    uint64_t half = (uint64_t)1 << (extra_bits - 1), rest = top & (2 * half - 1);
    /* 217706 / 2^16 is log2(10). */
    int exponent = ((power * 217706) >> 16) - zeros + extra_bits + 1076;
    if (rest - (half - 1) < 2 || exponent < 1 || exponent > 2045) return false;
    /* The leading bit of the significand adds one to the exponent, and so may rounding. */
    value->bits = ((uint64_t)(exponent - 1) << 52) + (top >> extra_bits) + (rest > half);
    return true;
}

__attribute__((noinline)) static double scale_exactly(Text start, Text stop, int power)
{
    char plain[LONGEST_NUMBER + 16], *q = plain;
    /* Without its decimal mark, the number reads the same in every locale. */
    for (; start < stop; start++)
        if (is_digit(*start)) *q++ = (char)*start;
    snprintf(q, 16, "e%d", power);
    return strtod(plain, NULL);
}

static Text read_word(Text p, Text end, bool has_sign, Value *value)
{
    static const char *const words[] = {"NaN", "nan", "inf", "Inf", "NA"};
    for (int i = 0; i < 5 - has_sign; i++) {
        Py_ssize_t length = (Py_ssize_t)strlen(words[i]);
        if (end - p > length && !memcmp(p, words[i], length)) {
            value->real = i == 2 || i == 3 ? INFINITY : NAN;
            return p + length;
        }
    }
    return NULL;
}

/* Return the end of the number at `p`, or NULL. */
static inline Text read_number(Text p, const Syntax *syntax, Value *value)
{
    bool negative = *p == '-', has_sign = negative | (*p == '+');
    Text start = p += has_sign;
    uint64_t digits = 0;
    if (is_digit(*p) && p[1] == syntax->decimal)
        digits = *p++ - '0';
    else
        p = read_digits(p, syntax->end, &digits);
    Py_ssize_t count = p - start, fraction = 0;
    if (syntax->integers) {
        value->bits = (digits ^ -(uint64_t)negative) + negative;
        return count && count <= EXACT_DIGITS && digits <= INT64_MAX ? p : NULL;
    }
    if (*p == syntax->decimal) {
        Text mark = p;
        p = read_digits(p + 1, syntax->end, &digits);
        count += fraction = p - mark - 1;
    }
    if (count > LONGEST_NUMBER) return NULL;
    if (count) {
        Text stop = p;
        int power = 0;
        if ((*p | 0x21) == 'e') { /* Also E, and Fortran's d and D. */
            bool down = p[1] == '-';
            Text first = p += 1 + (down | (p[1] == '+'));
            for (; is_digit(*p) && p - first < 6; p++) power = power * 10 + (*p - '0');
            if (p == first) return NULL;
            power = down ? -power : power;
        }
        power -= (int)fraction;
        for (Text q = start; count > EXACT_DIGITS && q < stop && (*q == '0' || !is_digit(*q)); q++)
            count -= *q == '0';
        if (count > EXACT_DIGITS || !scale_quickly(digits, power, syntax->powers, value))
            value->real = scale_exactly(start, stop, power);
    } else {
        p = read_word(start, syntax->end, has_sign, value);
        if (!p) return NULL;
    }
    value->bits |= (uint64_t)negative << 63;
    return p;
}

/* Return the end of the field at `p`, whose padding has been skipped, or NULL. */
static inline Text read_field(Text p, const Syntax *syntax, Value *value, bool *filled)
{
    bool quoted = *p == '"';
    p += quoted;
    if (quoted ? *p == '"' : *p == syntax->sep || is_line_end(p)) {
        value->real = NAN;
        return syntax->integers || (!quoted && syntax->sep == ' ') ? NULL : p + quoted;
    }
    *filled = true;
    p = read_number(p, syntax, value);
    return !p || !quoted ? p : *p == '"' ? p + 1 : NULL;
}

/* Return the end of a field that is not wanted, or NULL. */
static inline Text skip_field(Text p, const Syntax *syntax, bool *filled)
{
    Text start = p;
    if (*p == '"') {
        while (*++p != '"')
            if (*p < ' ') return NULL;
        return p + 1;
    }
    for (; *p != syntax->sep && *p != '\n' && *p != '\r'; p++)
        if (*p == '"' || *p == '#' || *p < ' ') return NULL;
    *filled |= p > start;
    return p == start && syntax->sep == ' ' ? NULL : p;
}

/* Return the end of an integer of up to seven digits that a separator follows, or NULL. */
static inline Text read_short_integer(Text p, const Syntax *syntax, Value *value)
{
    uint64_t digits = 0;
    bool negative = *p == '-';
    if (!syntax->integers || syntax->end - p < 9) return NULL;
    Text stop = read_digits(p + negative, syntax->end, &digits);
    value->bits = negative ? -digits : digits;
    return (size_t)(stop - p - negative - 1) < 7 && *stop == syntax->sep ? stop : NULL;
}

/* Parse exactly `rows` rows. `wanted` has a byte for each column. `out` may be NULL. */
static bool parse_rows(Text p, const Syntax rules, Text wanted, Py_ssize_t width,
                       Py_ssize_t rows, Value *restrict out)
{
    const Syntax *syntax = &rules;
    while (p < syntax->end) {
        p = skip_padding(p, syntax);
        if (!is_line_end(p)) {
            bool filled = false;
            if (!rows--) return false;
            for (Py_ssize_t column = 0; column < width; column++) {
                Value value;
                Text stop = out && wanted[column] ? read_short_integer(p, syntax, &value) : NULL;
                if (stop) {
                    *out++ = value;
                    filled = true;
                    p = stop + 1;
                    continue;
                }
                p = skip_padding(p, syntax);
                if (wanted[column]) {
                    if (!(p = read_field(p, syntax, &value, &filled))) return false;
                    if (out) *out++ = value;
                } else if (!(p = skip_field(p, syntax, &filled))) {
                    return false;
                }
                if (*p == syntax->sep) {
                    p++;
                    continue;
                }
                Text next = skip_padding(p, syntax);
                if (*next == syntax->sep)
                    next++;
                else if (!(syntax->sep == ' ' && next > p) && column < width - 1)
                    return false;
                p = next;
            }
            p = skip_padding(p, syntax);
            if (!filled || !is_line_end(p)) return false;
        }
        p += 1 + (*p == '\r');
    }
    return !rows;
}

static inline bool is_edge(unsigned char c, unsigned char sep)
{
    return c == sep || c == '\n' || c == '\r' || c == ' ' || c == '\t';
}

/* Tell whether every quote opens or closes a field within one line. */
static bool has_simple_quotes(Text start, Text end, unsigned char sep)
{
    Text line_end = start;
    for (Text p = start; (p = memchr(p, '"', end - p)); p++) {
        if (p > start && !is_edge(p[-1], sep)) return false;
        if (line_end <= p) line_end = memchr(p, '\n', end - p);
        p = memchr(p + 1, '"', line_end - p);
        if (!p || !is_edge(p[1], sep)) return false;
    }
    return true;
}

static bool count_rows(Text p, Text end, unsigned char sep, Py_ssize_t *rows, Py_ssize_t *lines)
{
    if (memchr(p, '#', end - p) || !has_simple_quotes(p, end, sep)) return false;
    for (Text q = p; (q = memchr(q, '\r', end - q)); q++)
        if (q[1] != '\n') return false;
    for (; p < end; ++*lines) {
        while (*p == ' ' || *p == '\t' || *p == sep) p++;
        /* Quotes around nothing may leave the row blank. */
        Text first = p + (*p == '"');
        if (*first > ' ' && *first != '"')
            ++*rows;
        else if (!is_line_end(p))
            return false;
        p = (Text)memchr(p, '\n', end - p) + 1;
    }
    return true;
}

typedef unsigned char Bytes __attribute__((vector_size(16)));
typedef uint64_t Words __attribute__((vector_size(16)));

/* Tell, far faster than by parsing, that all fields are short runs of digits and minus signs.
 * A misplaced sign passes, since its field is an error whatever the type. */
static bool has_short_integers(Text p, Text end, unsigned char sep)
{
    if (*p == sep) return false;
    for (; p < end; p += 16) {
        unsigned char padded[17];
        Text from = p;
        if (end - p < 17) from = memcpy(memset(padded, '\n', 17), p, end - p);
        Bytes here, next;
        memcpy(&here, from, 16);
        memcpy(&next, from + 1, 16);
        Words digit = (Words)(here - '0' < 10), minus = (Words)(here == '-');
        Words starts_field = (Words)((next - '0' < 10) | (next == '-'));
        Words line_end = (Words)(((here == '\n') | (here == '\r')) & (next != sep));
        Words fine = digit | minus | line_end | ((Words)(here == sep) & starts_field);
        /* A number too long for 64 bits fills one of the words. */
        if (~(fine[0] & fine[1]) || !~digit[0] || !~digit[1]) return false;
    }
    return true;
}

enum { LONG_DIGITS = 16, BLOCK = 512 };

/* Tell whether a run of LONG_DIGITS digits or more has no decimal mark on either side. */
VECTORISED static bool find_long_integer(Text start, Text end, unsigned char decimal)
{
    for (Text block = start; block < end; block += BLOCK) {
        /* A vectorised test passes over the blocks in which no such run can start. */
        if (block > start && end - block >= BLOCK + LONG_DIGITS) {
            unsigned char highest = 0;
            for (int i = 0; i < BLOCK; i++) {
                unsigned char lowest = is_digit(block[i - 1]) | (block[i - 1] == decimal) ? 0 : 255;
#pragma GCC unroll 16
                for (int k = 0; k < LONG_DIGITS; k++)
                    lowest = block[i + k] < lowest ? block[i + k] : lowest;
                highest = lowest > highest ? lowest : highest;
            }
            if (highest < '0') continue;
        }
        for (Text p = block; p < end && p < block + BLOCK; p++) {
            if (p > start && (is_digit(p[-1]) || p[-1] == decimal)) continue;
            Text first = p;
            while (is_digit(*p)) p++;
            if (p - first >= LONG_DIGITS && *p != decimal) return true;
        }
    }
    return false;
}

static bool ends_with_line_feed(const Py_buffer *text)
{
    return text->len && ((Text)text->buf)[text->len - 1] == '\n';
}

static PyObject *count(PyObject *self, PyObject *args)
{
    Py_buffer text;
    int sep;
    Py_ssize_t rows = 0, lines = 0;
    if (!PyArg_ParseTuple(args, "y*C", &text, &sep)) return NULL;
    bool done = ends_with_line_feed(&text);
    Py_BEGIN_ALLOW_THREADS
    done = done && count_rows(text.buf, (Text)text.buf + text.len, sep, &rows, &lines);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    return done ? Py_BuildValue("nn", rows, lines) : Py_BuildValue("");
}

static PyObject *has_long_integer(PyObject *self, PyObject *args)
{
    Py_buffer text;
    int decimal;
    if (!PyArg_ParseTuple(args, "y*C", &text, &decimal)) return NULL;
    bool found = !ends_with_line_feed(&text);
    Py_BEGIN_ALLOW_THREADS
    found = found || find_long_integer(text.buf, (Text)text.buf + text.len, decimal);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    return PyBool_FromLong(found);
}

static PyObject *parse(PyObject *self, PyObject *args)
{
    Py_buffer text, wanted, powers, out;
    int sep, decimal, integers;
    Py_ssize_t rows, columns = 0;
    if (!PyArg_ParseTuple(args, "y*CCy*npy*w*", &text, &sep, &decimal, &wanted, &rows, &integers,
                          &powers, &out))
        return NULL;
    for (Py_ssize_t i = 0; i < wanted.len; i++) columns += ((Text)wanted.buf)[i] != 0;
    Syntax syntax = {(Text)text.buf + text.len, sep, decimal, sep == '\t' ? ' ' : '\t', integers,
                     powers.buf};
    bool done = ends_with_line_feed(&text) && columns && rows >= 0 && sep != decimal
                && powers.len == 8 * (MAX_POWER - MIN_POWER + 1)
                && (!out.len || out.len / 8 / columns == rows);
    Py_BEGIN_ALLOW_THREADS
    if (done && !(integers && !out.len && has_short_integers(text.buf, syntax.end, sep)))
        done = parse_rows(text.buf, syntax, wanted.buf, wanted.len, rows, out.len ? out.buf : NULL);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    PyBuffer_Release(&wanted);
    PyBuffer_Release(&powers);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

PyObject *slabio_format(PyObject *self, PyObject *args);

static PyMethodDef methods[] = {
    {"count", count, METH_VARARGS, NULL},
    {"has_long_integer", has_long_integer, METH_VARARGS, NULL},
    {"parse", parse, METH_VARARGS, NULL},
    {"format", slabio_format, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module); }

/* Count, examine and parse rows of plain numbers and dates, without the GIL.
 *
 * This module is optional. It gives up at anything unusual, and polars, in fields.py, takes over
 * and alone decides what is an error. Text must end with a line feed: no loop reads past one.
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

/* What is done with a column, and what its numbers can show. dialect.py explains the latter. */
enum { SKIPPED, NUMBER, LABEL };
enum { REAL = 1, MARKED = 2, EMPTY = 4, NEGATIVE = 8, PADDED = 16, ROUNDED = 32 };

#define INLINE static inline __attribute__((always_inline))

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

static const uint32_t TENS[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};

/* Load eight bytes as digit values, and return a mask with bits in each byte that is no digit. */
static inline uint64_t load_digits(Text p, uint64_t *word)
{
    memcpy(word, p, 8);
    *word ^= 0x3030303030303030;
    return (*word | (*word + 0x0606060606060606)) & 0xF0F0F0F0F0F0F0F0;
}

/* Append digits to `*number`, modulo 2^64. */
static inline Text read_digits(Text p, Text end, uint64_t *number)
{
    uint64_t n = *number;
    /* Eight bytes at a time, which avoids a mispredicted branch for each number. */
    for (; end - p >= 8; p += 8) {
        uint64_t word, others = load_digits(p, &word);
        if (others) {
            int count = __builtin_ctzll(others) / 8;
            *number = n * TENS[count] + eight_digits(word << (63 - 8 * count) << 1);
            return p + count;
        }
        n = n * TENS[8] + eight_digits(word);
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

/* Return the end of the number at `p`, or NULL. With `traits`, note those instead of the value. */
INLINE Text read_number(Text p, const Syntax *syntax, Value *value, unsigned char *traits)
{
    bool negative = *p == '-', has_sign = negative | (*p == '+');
    Text start = p += has_sign;
    uint64_t digits = 0;
    if (is_digit(*p) && p[1] == syntax->decimal)
        digits = *p++ - '0';
    else
        p = read_digits(p, syntax->end, &digits);
    Py_ssize_t count = p - start, fraction = 0;
    if (syntax->integers || (traits && count && *p != syntax->decimal && (*p | 0x21) != 'e')) {
        value->bits = (digits ^ -(uint64_t)negative) + negative;
        if (traits && digits <= INT64_MAX)
            *traits |= NEGATIVE * (negative && digits)
                       | PADDED * (!has_sign && *start == '0' && count > 2)
                       | ROUNDED * (digits >> 53 && (uint64_t)(double)digits != digits);
        return count && count <= EXACT_DIGITS && digits <= INT64_MAX ? p : NULL;
    }
    if (*p == syntax->decimal) {
        Text mark = p;
        p = read_digits(p + 1, syntax->end, &digits);
        count += fraction = p - mark - 1;
        if (traits) *traits |= MARKED;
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
        if (traits) return *traits |= REAL, p;
        power -= (int)fraction;
        for (Text q = start; count > EXACT_DIGITS && q < stop && (*q == '0' || !is_digit(*q)); q++)
            count -= *q == '0';
        if (count > EXACT_DIGITS || !scale_quickly(digits, power, syntax->powers, value))
            value->real = scale_exactly(start, stop, power);
    } else {
        p = read_word(start, syntax->end, has_sign, value);
        if (!p) return NULL;
        if (traits) *traits |= p - start == 2 ? EMPTY : REAL; /* NA, or else NaN or infinity. */
    }
    value->bits |= (uint64_t)negative << 63;
    return p;
}

/* Return the end of the field at `p`, whose padding has been skipped, or NULL. */
INLINE Text read_field(Text p, const Syntax *syntax, Value *value, unsigned char *traits,
                       bool *filled)
{
    bool quoted = *p == '"';
    p += quoted;
    if (quoted ? *p == '"' : *p == syntax->sep || is_line_end(p)) {
        *value = syntax->integers ? (Value){.integer = INT64_MIN} : (Value){.real = NAN};
        if (traits) *traits |= EMPTY;
        return !quoted && syntax->sep == ' ' ? NULL : p + quoted;
    }
    *filled = true;
    p = read_number(p, syntax, value, traits);
    return !p || !quoted ? p : *p == '"' ? p + 1 : NULL;
}

/* Return the end of a field that is no number, or NULL. With `copy`, append it there as a line. */
INLINE Text pass_field(Text p, const Syntax *syntax, unsigned char **copy, bool *filled)
{
    Text start = p;
    unsigned char *to = copy ? *copy : NULL;
    if (*p == '"') {
        for (p++; *p != '"' || *++p == '"'; p++) {
            if (*p < ' ') return NULL;
            if (copy) *to++ = *p;
        }
        *filled |= start[1] > ' ' && start[1] != '"';
    } else {
        for (; *p != syntax->sep && *p >= ' '; p++)
            if (copy) *to++ = *p;
        if (p == start && syntax->sep == ' ') return NULL;
        *filled |= p > start;
    }
    if (copy) *to++ = '\n', *copy = to;
    return p;
}

/* Read a number of up to seven characters besides its sign, all from one word. Return its end, or
 * NULL if it has another form or neither a separator nor a line feed follows it. */
INLINE Text read_short_number(Text p, const Syntax *syntax, Value *value)
{
    if (syntax->end - p < 9) return NULL;
    bool negative = *p == '-';
    uint64_t word, others = load_digits(p += negative, &word) | 1ULL << 63;
    int count = __builtin_ctzll(others) / 8;
    if (syntax->integers) {
        value->bits = eight_digits(word << (63 - 8 * count) << 1);
        value->bits = negative ? -value->bits : value->bits;
    } else {
        if (p[count] != syntax->decimal || count - 1U > 5) return NULL;
        /* The digits before the mark move up into its place. The division rounds only once. */
        uint64_t through_mark = (256ULL << 8 * count) - 1;
        int whole = count;
        count = __builtin_ctzll(others & ~through_mark) / 8;
        word = (word << 8 & through_mark) | (word & ~through_mark);
        value->real = eight_digits(word << (64 - 8 * count)) / (double)TENS[count - whole - 1];
        value->bits |= (uint64_t)negative << 63;
    }
    return count && (p[count] == syntax->sep || p[count] == '\n') ? p + count : NULL;
}

/* Return the end of the line in which `p` lies, or NULL if a quote may be open there. */
static inline Text pass_line(Text p, Text end, bool has_quotes)
{
    Text stop = memchr(p, '\n', end - p);
    bool open = false;
    for (; has_quotes && p < stop; p++) open ^= *p == '"';
    return open ? NULL : stop;
}

typedef struct {
    Py_ssize_t rows, lines;
    Py_ssize_t examined;            /* The later columns have nothing more to show. */
    Value *values;                  /* To parse: the buffer for exactly `rows` rows. */
    unsigned char *traits, *labels; /* To examine: a byte for each column, and a buffer for text. */
} Output;

/* Parse or examine rows. `roles` has a byte for each column. */
INLINE bool read_rows(Text p, const Syntax *syntax, Text roles, Py_ssize_t width, Output *output,
                      bool examines)
{
    Value value, *restrict out = output->values;
    unsigned char *labels = output->labels;
    Py_ssize_t rows = 0, lines = 0;
    bool is_short = !examines && syntax->end - p < 14 * width * output->rows;
    bool has_quotes = examines && memchr(p, '"', syntax->end - p);
    for (; p < syntax->end; p += 1 + (*p == '\r'), lines++) {
        if (is_line_end(p = skip_padding(p, syntax))) continue;
        if (*p == '#' || rows++ == output->rows) return false;
        bool filled = false;
        for (Py_ssize_t column = 0; column < width; column++) {
            if (examines && column == output->examined && filled) {
                if (!(p = pass_line(p, syntax->end, has_quotes))) return false;
                break;
            }
            bool is_number = roles[column] == NUMBER;
            Text stop = is_number && is_short ? read_short_number(p, syntax, &value) : NULL;
            if (stop && (*stop == syntax->sep || column == width - 1)) {
                *out++ = value;
                filled = true;
                p = stop;
                if (*p != syntax->sep) break;
                p++;
                continue;
            }
            unsigned char *traits = examines ? output->traits + column : NULL;
            p = skip_padding(p, syntax);
            if (is_number)
                p = read_field(p, syntax, &value, traits, &filled);
            else if (examines && roles[column] == LABEL)
                p = pass_field(p, syntax, &labels, &filled);
            else
                p = pass_field(p, syntax, NULL, &filled);
            if (!p) return false;
            if (is_number && !examines) *out++ = value;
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
        if (!filled || !is_line_end(p = skip_padding(p, syntax))) return false;
    }
    output->rows = rows, output->lines = lines, output->labels = labels;
    return true;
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

static bool has_lone_return(Text p, Text end)
{
    for (; (p = memchr(p, '\r', end - p)); p++)
        if (p[1] != '\n') return true;
    return false;
}

static bool count_rows(Text p, Text end, unsigned char sep, Py_ssize_t *rows, Py_ssize_t *lines)
{
    if (memchr(p, '#', end - p) || !has_simple_quotes(p, end, sep) || has_lone_return(p, end))
        return false;
    for (; p < end; ++*lines) {
        bool has_fields = false;
        for (; *p == ' ' || *p == '\t' || *p == sep; p++) has_fields |= *p == sep && sep != ' ';
        /* Quotes around nothing may leave the row blank. */
        Text first = p + (*p == '"');
        if (*first > ' ' && *first != '"')
            ++*rows;
        else if (has_fields || !is_line_end(p))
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

/* Tell whether a run of digits without a decimal mark on either side may be PADDED or ROUNDED. */
VECTORISED static bool has_unusual_integer(Text start, Text end, unsigned char decimal)
{
    for (Text block = start; block < end; block += BLOCK) {
        /* A vectorised test passes over the blocks in which no such run can start. */
        if (block > start && end - block >= BLOCK + LONG_DIGITS) {
            unsigned char highest = 0, padded = 0;
            for (int i = 0; i < BLOCK; i++) {
                unsigned char lowest = is_digit(block[i - 1]) | (block[i - 1] == decimal) ? 0 : 255;
#pragma GCC unroll 16
                for (int k = 0; k < LONG_DIGITS; k++) {
                    lowest = block[i + k] < lowest ? block[i + k] : lowest;
                    if (k == 2) padded |= (lowest >= '0') & (block[i] == '0');
                }
                highest = lowest > highest ? lowest : highest;
            }
            if (highest < '0' && !padded) continue;
        }
        for (Text p = block; p < end && p < block + BLOCK; p++) {
            if (p > start && (is_digit(p[-1]) || p[-1] == decimal)) continue;
            Text first = p;
            while (is_digit(*p)) p++;
            if (p - first >= (*first == '0' ? 3 : LONG_DIGITS) && *p != decimal) return true;
        }
    }
    return false;
}

static bool ends_with_line_feed(const Py_buffer *text)
{
    return text->len && ((Text)text->buf)[text->len - 1] == '\n';
}

static Syntax syntax_of(const Py_buffer *text, int sep, int decimal)
{
    return (Syntax){(Text)text->buf + text->len, sep, decimal, sep == '\t' ? ' ' : '\t'};
}

/* Return the numbers of rows and lines, or None if it takes `examine`: with `some_integers` for an
 * unusual integer, and with `only_integers` for any field that is no short integer. */
static PyObject *count(PyObject *self, PyObject *args)
{
    Py_buffer text;
    int sep, decimal, some_integers, only_integers;
    Py_ssize_t rows = 0, lines = 0;
    if (!PyArg_ParseTuple(args, "y*CCpp", &text, &sep, &decimal, &some_integers, &only_integers))
        return NULL;
    Text start = text.buf, end = start + text.len;
    bool done = ends_with_line_feed(&text) && sep != decimal;
    Py_BEGIN_ALLOW_THREADS
    done = done && (!only_integers || has_short_integers(start, end, sep))
           && !(some_integers && has_unusual_integer(start, end, decimal))
           && count_rows(start, end, sep, &rows, &lines);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    return done ? Py_BuildValue("nn", rows, lines) : Py_BuildValue("");
}

/* Fill `traits` and `labels`. Return the numbers of rows, lines and bytes of labels, or None. */
static PyObject *examine(PyObject *self, PyObject *args)
{
    Py_buffer text, roles, traits, labels;
    int sep, decimal;
    Py_ssize_t examined;
    if (!PyArg_ParseTuple(args, "y*CCy*nw*w*", &text, &sep, &decimal, &roles, &examined, &traits,
                          &labels))
        return NULL;
    const Syntax syntax = syntax_of(&text, sep, decimal);
    Output output = {.rows = -1, .examined = examined, .traits = traits.buf, .labels = labels.buf};
    /* A label and its line feed are no longer than its field and the separator. */
    bool done = ends_with_line_feed(&text) && sep != decimal && traits.len == roles.len
                && (labels.len >= text.len || !memchr(roles.buf, LABEL, roles.len));
    Py_BEGIN_ALLOW_THREADS
    done = done && !has_lone_return(text.buf, syntax.end)
           && read_rows(text.buf, &syntax, roles.buf, roles.len, &output, true);
    Py_END_ALLOW_THREADS
    Py_ssize_t size = output.labels - (unsigned char *)labels.buf;
    PyBuffer_Release(&text);
    PyBuffer_Release(&roles);
    PyBuffer_Release(&traits);
    PyBuffer_Release(&labels);
    return done ? Py_BuildValue("nnn", output.rows, output.lines, size) : Py_BuildValue("");
}

/* Fill `out` with int64 or float64, and tell whether the text had exactly as many numbers. */
static PyObject *parse(PyObject *self, PyObject *args)
{
    Py_buffer text, roles, powers, out;
    int sep, decimal, integers;
    if (!PyArg_ParseTuple(args, "y*CCy*py*w*", &text, &sep, &decimal, &roles, &integers, &powers,
                          &out))
        return NULL;
    Py_ssize_t columns = 0;
    for (Py_ssize_t i = 0; i < roles.len; i++) columns += ((Text)roles.buf)[i] == NUMBER;
    Syntax syntax = syntax_of(&text, sep, decimal);
    syntax.integers = integers, syntax.powers = powers.buf;
    Py_ssize_t rows = columns ? out.len / 8 / columns : 0;
    Output output = {.rows = rows, .values = out.buf};
    bool done = ends_with_line_feed(&text) && sep != decimal
                && powers.len == 8 * (MAX_POWER - MIN_POWER + 1);
    Py_BEGIN_ALLOW_THREADS
    done = done && read_rows(text.buf, &syntax, roles.buf, roles.len, &output, false);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    PyBuffer_Release(&roles);
    PyBuffer_Release(&powers);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done && output.rows == rows);
}

/* Parse lines that all have the form of `model`, in which the bytes 1 to 6 stand for the digits of
 * the year, month, day, hour, minute and second. Give up at any other line, or impossible date. */
static bool read_dates(Text p, Text model, Py_ssize_t length, int64_t *out, Py_ssize_t count)
{
    static const int BEFORE[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
    for (; count--; p += length) {
        unsigned parts[7] = {0}, number = 0, wrong = 0;
        for (Py_ssize_t i = 0; i < length; i++) {
            if (model[i] > 6) {
                wrong |= p[i] != model[i];
                continue;
            }
            wrong |= !is_digit(p[i]);
            number = 10 * number + p[i] - '0';
            if (model[i + 1] != model[i]) parts[model[i]] = number, number = 0;
        }
        unsigned year = parts[1], month = parts[2] - 1, day = parts[3] - 1;
        bool is_leap = year % 4 == 0 && (year % 100 || year % 400 == 0);
        if (wrong || year < 1000 || month > 11 || parts[4] > 23 || parts[5] > 59 || parts[6] > 59
            || day >= (unsigned)(BEFORE[month + 1] - BEFORE[month] + (is_leap && month == 1)))
            return false;
        int64_t past = year - 1, days = 365 * past + past / 4 - past / 100 + past / 400 - 719162;
        days += BEFORE[month] + (is_leap && month > 1) + day;
        *out++ = 86400 * days + 3600 * parts[4] + 60 * parts[5] + parts[6];
    }
    return true;
}

/* Fill `out` with seconds since 1970, and tell whether the text had exactly as many dates. */
static PyObject *dates(PyObject *self, PyObject *args)
{
    Py_buffer text, model, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &text, &model, &out)) return NULL;
    bool done = ends_with_line_feed(&model) && text.len == out.len / 8 * model.len;
    Py_BEGIN_ALLOW_THREADS
    done = done && read_dates(text.buf, model.buf, model.len, out.buf, out.len / 8);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&text);
    PyBuffer_Release(&model);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

PyObject *slabio_format(PyObject *self, PyObject *args);
PyObject *slabio_label(PyObject *self, PyObject *args);

static PyMethodDef methods[] = {
    {"count", count, METH_VARARGS, NULL},
    {"examine", examine, METH_VARARGS, NULL},
    {"parse", parse, METH_VARARGS, NULL},
    {"dates", dates, METH_VARARGS, NULL},
    {"format", slabio_format, METH_VARARGS, NULL},
    {"label", slabio_label, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module); }

/* One deflate stream for a shuffled chunk, with an encoder chosen for each byte plane.
 *
 * The low planes of measured or simulated floats are noise, and a deflater spends most of its time
 * failing to shrink them. Such a plane is stored, apart from its runs of fill. ISA-L is about five
 * times as fast as libdeflate on the other planes, but finds fewer matches. A plane takes one of
 * these two shortcuts while the bytes that they are estimated to add stay within a tolerated share
 * of the result. The estimate comes from byte counts and errs high. Where it forbids a shortcut,
 * both encoders are tried on a sample, and ISA-L takes as much of the chunk as that measure allows.
 *
 * libdeflate always ends the stream, so it takes everything after the first byte that needs it.
 * Every choice depends on the chunk's bytes alone.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PLANES 16
#define SHORTEST_PLANE 2048 /* Below this, the headers of separate blocks cost too much. */
#define WINDOW 32768        /* How far back a deflate match can reach. */
#define STORED_BLOCK 65535
#define STRETCH 16384 /* About the length over which zlib keeps one Huffman code. */
#define SAMPLES 1024  /* The bytes of each stretch that are counted. */
#define RUN 24        /* A run of this length pays for the blocks around it. */
#define BEST_RATIO (1 / 1032.0) /* Two bits for each match of 258 bytes. */
#define ANCHOR 0x5B
#define ANCHOR_BITS 10
#define LONGEST_PIECE 32768 /* A trial takes two pieces of a plane. */
#define TRUST 0.8           /* Short pieces have fewer matches to miss, and so flatter ISA-L. */
#define LAZY_LEVEL 5

/* The start of ISA-L's isal_zstream, which is the same in all its versions 2.x since 2.20. */
typedef struct {
    const uint8_t *next_in;
    uint32_t avail_in, total_in;
    uint8_t *next_out;
    uint32_t avail_out, total_out;
    void *hufftables;
    uint32_t level, level_buf_size;
    uint8_t *level_buf;
    uint16_t end_of_stream, flush, gzip_flag, hist_bits;
    uint64_t private_state[32768]; /* Three times what ISA-L needs. */
    uint64_t tokens[49152];
} IsalStream;

#define ISAL_LEVEL 2
#define ISAL_FULL_FLUSH 2

typedef struct {
    int level, planes;
    double tolerance;
    void *(*create)(int);
    size_t (*compress)(void *, const void *, size_t, void *, size_t);
    void (*isal_init)(IsalStream *); /* NULL without ISA-L. */
    int (*isal_deflate)(IsalStream *);
    void *compressors[2]; /* At `level`, and at LAZY_LEVEL. */
    IsalStream *isal;
} Deflater;

/* What a sample tells of a plane. All are shares of the plane's length. */
typedef struct {
    double entropy;  /* What Huffman codes alone would leave of it. */
    double repeats;  /* What lies in matches. It is only looked for among noise. */
    double saving;   /* What deflate could save, if that is little. */
    double noise;    /* What no encoder can remove, where noise is mixed with one fill value. */
    double forecast; /* A guess at what ISA-L will leave of it. */
} Survey;

/* What is left of a plane, and how much of that is due to a shortcut, as shares of its length. */
typedef struct {
    double ratio, excess;
} Cost;

/* Within 0.01 of the binary logarithm, without linking the maths library. */
static double rough_log2(uint32_t n)
{
    int whole = 31 - __builtin_clz(n);
    double rest = (double)n / (double)(1u << whole) - 1;
    return whole + rest + 0.344 * rest * (1 - rest);
}

/* For each count of a value among the samples, count * log2(count) / SAMPLES. */
static double weighted_logs[SAMPLES + 1];

__attribute__((constructor)) static void fill_weighted_logs(void)
{
    for (uint32_t n = 2; n <= SAMPLES; n++) weighted_logs[n] = n * rough_log2(n) / SAMPLES;
}

/* The share of a plane in matches of `width` bytes, judged by those that start with `anchor`.
 *
 * A repeat holds its anchors at the same places as its original, so it is found at any distance.
 * `seen` has the latest anchor for each hash.
 */
static inline double repeated_share(const uint8_t *plane, size_t size, uint8_t anchor, size_t width,
                                    const uint8_t **seen)
{
    size_t anchors = 0, repeats = 0;
    const uint8_t *at = plane, *end = plane + size - width;
    for (; at < end && (at = memchr(at, anchor, (size_t)(end - at))); at += width, anchors++) {
        uint64_t word = 0;
        memcpy(&word, at, width);
        const uint8_t **slot = &seen[word * 0x9E3779B97F4A7C15u >> (64 - ANCHOR_BITS)];
        repeats += *slot && at - *slot <= WINDOW && !memcmp(*slot, at, width);
        *slot = at;
    }
    return anchors ? (double)repeats / (double)anchors : 0;
}

/* Whether the start of a plane of few values repeats itself more than such values do by chance. */
static bool is_periodic(const uint8_t *plane)
{
    const uint8_t *seen[1 << ANCHOR_BITS] = {0};
    return repeated_share(plane, SHORTEST_PLANE, *plane, 8, seen) > 0.2;
}

/* The planes of a chunk share `seen`, because one may repeat another. */
static Survey survey(const uint8_t *plane, size_t size, const uint8_t **seen)
{
    size_t stretches = size < STRETCH ? 1 : size / STRETCH, length = size / stretches;
    /* In units of 1/SAMPLES. The samples span the stretch, and do not keep pace with its rows. */
    size_t step = (length - length / 149) | 1;
    double bits = 0, pairs = 0, twins = 0;
    double rest = 0, rest_pairs = 0, rest_equal = 0; /* Without each stretch's commonest value. */
    for (size_t stretch = 0; stretch < stretches; stretch++) {
        /* Four histograms and four sums, so that no addition waits for the one before. */
        uint16_t counts[4][256] = {{0}};
        uint32_t equal = 0, neighbours = 0, most = 0;
        for (size_t i = 0; i < SAMPLES; i++) {
            const uint8_t *at = plane + stretch * length + i * step / SAMPLES;
            counts[i % 4][*at]++;
            neighbours += at[0] == at[1];
        }
        uint16_t *total = counts[0];
        for (int value = 0; value < 256; value++) {
            uint32_t n = total[value] += counts[1][value] + counts[2][value] + counts[3][value];
            equal += n * (n - 1) / 2;
            most = n > most ? n : most;
        }
        double sums[4] = {0};
        for (int value = 0; value < 256; value += 4)
            for (int i = 0; i < 4; i++) sums[i] += weighted_logs[total[value + i]];
        bits -= sums[0] + sums[1] + sums[2] + sums[3];
        pairs += equal;
        twins += neighbours;
        rest += SAMPLES - most;
        rest_pairs += (SAMPLES - most) * (SAMPLES - most - 1.0) / 2;
        rest_equal += equal - most * (most - 1) / 2;
        bits += rough_log2(SAMPLES);
    }
    /* Entropy from so few samples is too low for noise. Chi-square has no such bias, and near a
     * flat histogram a byte has chi-square / (2 ln 2) bits to spare. */
    double chance = pairs / (double)stretches / (SAMPLES * (SAMPLES - 1) / 2);
    double chi_square = 256 * chance - 1;
    Survey found = {.entropy = bits / (double)stretches / 8};
    rest /= (double)stretches * SAMPLES;
    bool is_filled = rest > 0.2 && rest < 0.97 && 255 * rest_equal < 1.3 * rest_pairs;
    if (found.entropy > 0.75 || is_filled)
        found.repeats = repeated_share(plane, size, ANCHOR, 4, seen);
    /* Runs of other values than the commonest, as resampling leaves, may all lack an anchor. */
    twins /= (double)stretches * SAMPLES;
    double in_runs = twins - (1 - rest) - 0.5 * rest;
    if (in_runs > found.repeats && (found.entropy > 0.75 || is_filled)) found.repeats = in_runs;
    found.saving = (chi_square > 0 ? chi_square / 11 : 0) + 0.7 * found.repeats;
    /* Neighbours that are equal more often than by chance form runs, which deflate shortens. */
    bool has_runs = twins > 1.15 * chance + 0.03;
    if (is_filled && found.repeats < 0.05)
        found.forecast = found.noise =
            rest * (1 - (255 * rest_equal / rest_pairs - 1) / 11 - 0.7 * found.repeats);
    else if (found.entropy > 0.75) found.forecast = 1 - 0.7 * found.repeats;
    else found.forecast = has_runs || is_periodic(plane) ? found.entropy / 2 : found.entropy;
    return found;
}

/* By how much of its length zlib would beat an encoder that left `ratio` of a plane with fill. */
static double above_noise(double ratio, Survey plane)
{
    return ratio - plane.noise > 0.005 ? ratio - plane.noise - 0.003 : 0.002;
}

/* By how much of a plane's length zlib would beat ISA-L, which left `ratio` of it.
 *
 * The factors are fitted to model output. The two agree where only Huffman codes help, and differ
 * most where about half of the plane is left.
 */
static double isal_excess(double ratio, Survey plane)
{
    if (ratio > 1) ratio = 1;
    bool is_literals = plane.entropy > 0.2 && ratio >= plane.entropy;
    double usual = is_literals ? 0.006 : 0.42 * ratio * (1 - ratio);
    if (plane.noise && above_noise(ratio, plane) < usual) usual = above_noise(ratio, plane);
    if (ratio > BEST_RATIO && ratio - BEST_RATIO < usual) usual = ratio - BEST_RATIO;
    /* ISA-L skips ahead in what looks like noise, and can miss the repeats that the survey saw. */
    double missed = 0.7 * plane.repeats - (1 - ratio);
    return usual > missed ? usual : missed;
}

/* These three tell the size of their blocks, which end on a byte and do not end the stream. */
static size_t store(const uint8_t *from, size_t size, uint8_t *to)
{
    uint8_t *start = to;
    for (size_t n; size; from += n, size -= n, to += 5 + n) {
        n = size < STORED_BLOCK ? size : STORED_BLOCK;
        uint8_t header[] = {0, (uint8_t)n, (uint8_t)(n >> 8), (uint8_t)~n, (uint8_t)(~n >> 8)};
        memcpy(to, header, 5);
        memcpy(to + 5, from, n);
    }
    return (size_t)(to - start);
}

typedef struct {
    uint8_t *to;
    uint32_t bits, count;
} BitWriter;

static void put_bits(BitWriter *w, uint32_t bits, uint32_t count)
{
    w->bits |= bits << w->count;
    for (w->count += count; w->count >= 8; w->count -= 8, w->bits >>= 8)
        *w->to++ = (uint8_t)w->bits;
}

/* A match of 3 to 258 bytes at distance 1, in the fixed Huffman code of RFC 1951. */
static void put_repeat(BitWriter *w, uint32_t length)
{
    uint32_t n = length - 3, extra = n < 8 || n == 255 ? 0 : 29 - (uint32_t)__builtin_clz(n);
    uint32_t symbol = n == 255 ? 285 : 257 + 4 * extra + (n >> extra);
    uint32_t code = symbol < 280 ? symbol - 256 : symbol - 280 + 0xC0;
    for (int bit = symbol < 280 ? 6 : 7; bit >= 0; bit--) put_bits(w, code >> bit & 1, 1);
    put_bits(w, n & ((1u << extra) - 1), extra + 5);
}

/* Stored blocks, with a short block of matches for each long run, such as an edge chunk's fill. */
static size_t store_around_runs(const uint8_t *from, size_t size, uint8_t *to)
{
    const uint8_t *last = from + size - 1, *at = from;
    uint8_t *end = to;
    for (;;) {
        while (last - at > RUN && (at[0] != at[RUN - 1] || memcmp(at, at + 1, RUN - 1))) at += RUN;
        bool is_over = last - at <= RUN;
        while (!is_over && at > from && at[-1] == at[0]) at--;
        size_t literals = (size_t)((is_over ? last : at) + 1 - from);
        /* After a block of matches, the byte that ends it also starts the stored block. */
        uint8_t *start = end - (end > to), shared = end > to ? *start : 0;
        end = start + store(from, literals, start);
        *start = shared;
        if (is_over) return (size_t)(end - to);
        for (from = at + 1; at + 1 < last && at[1] == at[0]; at++) {}
        BitWriter w = {end, 2, 3}; /* A block of fixed codes that is not the last. */
        for (size_t n; (n = (size_t)(at + 1 - from)) >= 3; from += n)
            put_repeat(&w, (uint32_t)(n = n < 258 ? n : 258));
        put_bits(&w, 0, 7 + 3 + 7); /* Its end, the next block's type, and padding. */
        end = w.to;
        at = from;
    }
}

static size_t with_isal(Deflater *d, const uint8_t *from, size_t size, uint8_t *to, size_t space)
{
    if (!d->isal_init || space > UINT32_MAX || (!d->isal && !(d->isal = malloc(sizeof *d->isal))))
        return 0;
    IsalStream *stream = d->isal;
    d->isal_init(stream);
    stream->next_in = from;
    stream->avail_in = (uint32_t)size;
    stream->next_out = to;
    stream->avail_out = (uint32_t)space;
    stream->level = ISAL_LEVEL;
    stream->level_buf = (uint8_t *)stream->tokens;
    stream->level_buf_size = sizeof stream->tokens;
    stream->flush = ISAL_FULL_FLUSH;
    stream->end_of_stream = 0;
    int failure = d->isal_deflate(stream);
#ifdef __x86_64__
    /* ISA-L leaves the wide registers in use, which slows the SSE code after it by a third. */
    if (__builtin_cpu_supports("avx")) __asm__ volatile("vzeroupper");
#endif
    return failure ? 0 : stream->total_out;
}

static int distinct_values(const uint8_t *from, size_t count, size_t step)
{
    uint8_t is_seen[256] = {0};
    int distinct = 0;
    for (size_t i = 0; i < count; i++) is_seen[from[i * step]] = 1;
    for (int value = 0; value < 256; value++) distinct += is_seen[value];
    return distinct;
}

/* Below its lazy levels, libdeflate takes only long matches if the first 4 KiB have few distinct
 * values. A field that starts with fill could then become twice as large as zlib makes it. */
static size_t with_libdeflate(Deflater *d, const uint8_t *from, size_t size, uint8_t *to,
                              size_t space)
{
    bool is_greedy = size > 8192 && d->level && d->level < LAZY_LEVEL;
    int first = is_greedy ? distinct_values(from, 4096, 1) : 256;
    bool is_lazy = first < 64 && 2 * first < distinct_values(from, 1024, size / 1024);
    void **compressor = &d->compressors[is_lazy];
    if (!*compressor && !(*compressor = d->create(is_lazy ? LAZY_LEVEL : d->level))) return 0;
    return d->compress(*compressor, from, size, to, space);
}

/* A chunk while it is encoded. */
typedef struct {
    const uint8_t *from;
    uint8_t *to;
    size_t length, space; /* Of one plane, and of `to`. */
    int planes, encoded;  /* How many planes there are, and how many have taken a shortcut. */
    size_t ends[MOST_PLANES + 1]; /* The size of the stream after so many planes. */
    bool by_isal[MOST_PLANES];    /* Otherwise the plane is stored. */
    Survey surveys[MOST_PLANES];
    Cost costs[MOST_PLANES];
} Chunk;

/* Encodes planes while the estimates allow shortcuts. Tells how many are within the tolerance. */
static int take_shortcuts(Deflater *d, Chunk *c)
{
    const uint8_t *seen[1 << ANCHOR_BITS] = {0};
    Survey *surveys = c->surveys;
    double allowance = 0; /* What the shortcuts may still add, in lengths of a plane. */
    /* zlib gives short planes a common Huffman code, which loses about a percent to ours. */
    bool is_short = c->planes > 1 && c->length <= STRETCH;
    double tolerance = d->tolerance + (d->tolerance && is_short ? 0.012 : 0);
    for (int n = 0; n < c->planes; n++) {
        surveys[n] = survey(c->from + (size_t)n * c->length, c->length, seen);
        c->by_isal[n] = surveys[n].saving >= 0.005 + d->tolerance / 8;
        c->costs[n] = (Cost){1, surveys[n].saving};
        if (!c->by_isal[n]) allowance += tolerance - surveys[n].saving;
    }
    /* A constant plane costs a little and earns nothing, so a later plane may pay for it. */
    int paid = 0;
    for (int n = 0; n < c->planes; n++) {
        const uint8_t *plane = c->from + (size_t)n * c->length;
        uint8_t *end = c->to + c->ends[n];
        size_t added = 0;
        bool is_noise = !c->by_isal[n], is_constant = surveys[n].entropy < 0.005;
        /* Whichever encoder takes this plane, it is large enough to pay for the constant ones. */
        if (!is_constant && allowance + tolerance * surveys[n].forecast / 4 >= 0) paid = n;
        if (is_noise) {
            added = store(plane, c->length, end);
        } else if (surveys[n].noise && tolerance) {
            added = store_around_runs(plane, c->length, end);
            double ratio = (double)added / (double)c->length;
            c->costs[n] = (Cost){ratio, above_noise(ratio, surveys[n])};
            double gain = tolerance * ratio - c->costs[n].excess;
            if ((c->by_isal[n] = gain < 0)) added = 0;
            else allowance += gain;
        }
        if (!added && tolerance) {
            /* The forecast spares encoding a plane twice where ISA-L has no chance. */
            double ratio = surveys[n].forecast;
            double hope = allowance + tolerance * ratio - isal_excess(ratio, surveys[n]);
            if (is_constant || hope > -0.012)
                added = with_isal(d, plane, c->length, end, c->space - c->ends[n]);
            ratio = (double)added / (double)c->length;
            allowance += tolerance * ratio - isal_excess(ratio, surveys[n]);
        }
        if (!added) break;
        c->ends[c->encoded = n + 1] = c->ends[n] + added;
        if (allowance >= 0 || is_noise) paid = n + 1;
        else if (!is_constant) break;
    }
    return paid;
}


/* Runs both encoders on a piece of each half of a plane. False if one of them fails. */
static bool try_both(Deflater *d, const uint8_t *plane, size_t length, double repeats, Cost *cost)
{
    size_t piece = length / 16 < LONGEST_PIECE ? length / 16 : LONGEST_PIECE;
    size_t size = 2 * piece, space = 2 * size, slow = 0, fast = 0;
    uint8_t *sample = malloc(size + space);
    for (size_t n = 0; sample && n < 2; n++)
        memcpy(sample + n * piece, plane + (2 * n + 1) * length / 4 - piece / 2, piece);
    if (sample && (fast = with_isal(d, sample, size, sample + size, space)))
        slow = with_libdeflate(d, sample, size, sample + size, space);
    free(sample);
    *cost = (Cost){(double)slow / (double)size, ((double)fast - (double)slow) / (double)size};
    /* Pieces hide the repeats that lie far apart. The survey has looked at the whole plane. */
    double hidden = 0.7 * repeats - (1 - cost->ratio);
    if (hidden > 0) *cost = (Cost){cost->ratio - hidden, cost->excess + hidden};
    return slow;
}

/* Whether two planes hold the same mix of fill, repeats and noise, as a float's low bytes do. */
static bool are_alike(Survey a, Survey b)
{
    double entropy = a.entropy - b.entropy, repeats = a.repeats - b.repeats;
    return a.entropy > 0.3 && entropy * entropy < 0.015 * 0.015 && repeats * repeats < 0.05 * 0.05;
}

/* How many planes, with a fraction, can take shortcuts by the measure of a trial on each. */
static double planes_by_trial(Deflater *d, Chunk *c)
{
    double allowance = 0, spent = 0, reach = 0;
    for (int n = 0; n < c->planes; n++) {
        const uint8_t *plane = c->from + (size_t)n * c->length;
        double repeats = c->surveys[n].repeats;
        if (c->by_isal[n] && n && c->by_isal[n - 1] && are_alike(c->surveys[n], c->surveys[n - 1]))
            c->costs[n] = c->costs[n - 1];
        else if (c->by_isal[n] && !try_both(d, plane, c->length, repeats, &c->costs[n]))
            return 0;
        allowance += TRUST * d->tolerance * c->costs[n].ratio;
    }
    /* ISA-L beats libdeflate on some planes, which then pay for earlier ones. */
    for (int n = 0; n < c->planes; spent += c->costs[n++].excess) {
        if (spent + c->costs[n].excess <= allowance) reach = n + 1;
        else if (spent <= allowance) reach = n + (allowance - spent) / c->costs[n].excess;
    }
    return reach;
}

/* Takes shortcuts beyond the `paid` planes, and adds them to the bytes that are done and made. */
static void extend_by_trial(Deflater *d, Chunk *c, int paid, size_t *done, size_t *made)
{
    double reach = planes_by_trial(d, c);
    size_t from = *done, to = *made;
    /* Values that repeat do so in every plane, and that shows best in the one of most entropy. */
    const uint8_t *seen[1 << ANCHOR_BITS] = {0};
    int most = 0;
    for (int n = 1; n < c->planes; n++)
        if (c->surveys[n].entropy > c->surveys[most].entropy) most = n;
    const uint8_t *varied = c->from + (size_t)most * c->length;
    bool may_repeat = c->surveys[most].entropy < 0.2
                      || repeated_share(varied, c->length, ANCHOR, 8, seen) > 0.3;
    for (int n = paid; reach > n + 0.2; n++) {
        const uint8_t *plane = c->from + from;
        size_t part = reach >= n + 1 ? c->length : (size_t)((reach - n) * (double)c->length);
        size_t added = n < c->encoded && part == c->length ? c->ends[n + 1] - to
                       : c->by_isal[n] ? with_isal(d, plane, part, c->to + to, c->space - to)
                                       : store(plane, part, c->to + to);
        /* A plane that shrinks quite unlike its sample may repeat itself at a distance, as a field
         * that is constant in time does. ISA-L can then be several times worse than libdeflate. */
        double tried = c->costs[n].ratio + c->costs[n].excess, found = (double)added / (double)part;
        bool is_unlike = found < 0.7 * tried - 0.004 || found > 1.5 * tried + 0.004;
        if (!added || (may_repeat && is_unlike)) return;
        from += part, to += added;
    }
    *done = from, *made = to;
}

/* Whether a plane is mostly a copy of an earlier one that a match can reach, as in the recurring
 * mantissas of rounded doubles. A shortcut sees one plane at a time, and would miss that. */
static bool has_twin_planes(const Chunk *c)
{
    enum { PROBES = 64 };
    for (size_t n = 1; n < (size_t)c->planes; n++)
        for (size_t back = 1; back <= n && back * c->length <= WINDOW; back++) {
            int varied = 0, copied = 0;
            for (size_t i = 0; i < PROBES; i++) {
                const uint8_t *at = c->from + n * c->length + i * (c->length - 4) / PROBES;
                bool is_varied = memcmp(at, at + 1, 3);
                varied += is_varied;
                copied += is_varied && !memcmp(at, at - back * c->length, 4);
            }
            if (copied > 2 && 4 * copied > varied) return true;
        }
    return false;
}

/* A raw deflate stream. Tells its size, or 0 if there is none. `space` is at least bound(size). */
static size_t deflate_planes(Deflater *d, const uint8_t *from, size_t size, uint8_t *to,
                             size_t space)
{
    int planes = d->planes <= MOST_PLANES && size % (size_t)d->planes == 0 ? d->planes : 1;
    Chunk c = {from, to, size / (size_t)planes, space, planes};
    bool has_shortcuts = c.length >= SHORTEST_PLANE && d->level && !has_twin_planes(&c);
    int paid = has_shortcuts ? take_shortcuts(d, &c) : 0;
    size_t done = (size_t)paid * c.length, made = c.ends[paid];
    /* Shorter planes may match each other, and pieces of them say too little about the encoders. */
    if (has_shortcuts && paid < planes && d->tolerance && c.length > WINDOW)
        extend_by_trial(d, &c, paid, &done, &made);
    if (made && done == size) {
        memcpy(to + made, "\3\0", 2); /* An empty final block. */
        return made + 2;
    }
    size_t rest = with_libdeflate(d, from + done, size - done, to + made, space - made);
    return rest ? made + rest : 0;
}

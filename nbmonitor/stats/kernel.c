/* Reduces a tensor in host memory to a row of statistics and histogram counts: see c_kernel.py.
 *
 * It takes addresses, so it needs neither torch's headers nor a build for each Python. A first pass
 * finds the range and the sums, in double. A second one, often over memory that is still in cache,
 * counts the bins that numpy.histogram would.
 */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH __builtin_prefetch
#else
#define INLINE static inline
#define PREFETCH(address) (void)(address)
#endif

/* The columns of columns.py, and the dtypes of c_kernel.py. */
enum { LOW, HIGH, FINITE, NON_FINITE, NON_ZERO, MEAN, MEAN_ABS, STD, BINS };
enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64 };
/* A block stays in the first cache. LIFT is above the error of a place, which is under 2^24. */
enum { BLOCK = 1024, MAX_BINS = 1024, MAX_PAIRED_BINS = 64, LIFT = 5 };
enum { PAIRS = MAX_PAIRED_BINS * MAX_PAIRED_BINS, SPARES = 16 };
/* Memory is asked for AHEAD bytes before it is read. */
enum { LANES = 8, AHEAD = 4096 };

/* Describes `values - minus`. */
typedef struct {
    unsigned long long values, minus, count;
    int dtype;
} Source;

typedef struct {
    double low, high, count, non_zero, sum, squares, sum_abs;
} Sums;

/* A place is a bin's number with `bits` binary digits after the point. */
typedef struct {
    int bins, bits, is_ordinary;
    double scale, edges[MAX_BINS + 1];
} Grid;

typedef struct {
    float narrow[2][BLOCK];
    double wide[BLOCK];
    int32_t places[BLOCK];
    uint16_t pairs[BLOCK / 2];
    uint32_t counts[PAIRS + SPARES];
    Grid grid;
    double row[BINS + MAX_BINS];
} Scratch;

/* Exactly one of the two is set. */
typedef struct {
    const float *narrow;
    const double *wide;
    int count;
} Block;

INLINE void add(Sums *total, Sums part) {
    total->low = part.low < total->low ? part.low : total->low;
    total->high = part.high > total->high ? part.high : total->high;
    total->count += part.count;
    total->non_zero += part.non_zero;
    total->sum += part.sum;
    total->squares += part.squares;
    total->sum_abs += part.sum_abs;
}

static int search(const Grid *grid, double value) {
    int first = 0;
    for (int last = grid->bins - 1; first < last;) {
        int middle = (first + last + 1) / 2;
        if (value >= grid->edges[middle]) first = middle;
        else last = middle - 1;
    }
    return first;
}

#define REAL float
#define TYPED(name) name##_narrow
#include "kernel_loops.h"
#undef REAL
#undef TYPED
#define REAL double
#define TYPED(name) name##_wide
#include "kernel_loops.h"

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_half(uint32_t half) {
    uint32_t magnitude = half & 0x7fff, bits;
    float subnormal = (float)(int32_t)magnitude * 0x1p-24f;
    memcpy(&bits, &subnormal, sizeof bits);
    uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 112u << 23 : 224u << 23);
    uint32_t is_normal = -(uint32_t)(magnitude >= 0x400);
    return from_bits((normal & is_normal) | (bits & ~is_normal) | (half & 0x8000) << 16);
}

INLINE const float *as_floats(uint64_t address, int dtype, uint64_t start, int count, float *out) {
    if (dtype == FLOAT32) return (const float *)(uintptr_t)address + start;
    const uint16_t *halves = (const uint16_t *)(uintptr_t)address + start;
    if (dtype == BFLOAT16)
        for (int i = 0; i < count; i++) out[i] = from_bits((uint32_t)halves[i] << 16);
    else
        for (int i = 0; i < count; i++) out[i] = from_half(halves[i]);
    return out;
}

/* Differences are taken in double, so that they are not rounded. */
INLINE Block load(const Source *source, uint64_t start, Scratch *scratch) {
    int count = source->count - start < BLOCK ? (int)(source->count - start) : BLOCK;
    double *wide = scratch->wide;
    if (source->dtype == FLOAT64) {
        const double *x = (const double *)(uintptr_t)source->values + start;
        if (!source->minus) return (Block){NULL, x, count};
        const double *minus = (const double *)(uintptr_t)source->minus + start;
        for (int i = 0; i < count; i++) wide[i] = x[i] - minus[i];
        return (Block){NULL, wide, count};
    }
    const float *x = as_floats(source->values, source->dtype, start, count, scratch->narrow[0]);
    if (!source->minus) return (Block){x, NULL, count};
    const float *minus = as_floats(source->minus, source->dtype, start, count, scratch->narrow[1]);
    for (int i = 0; i < count; i++) wide[i] = (double)x[i] - minus[i];
    return (Block){NULL, wide, count};
}

INLINE Block finite_part(Block block, Scratch *scratch) {
    float *narrow = scratch->narrow[0];
    double *wide = scratch->wide;
    if (block.wide) return (Block){NULL, wide, keep_finite_wide(block.wide, block.count, wide)};
    return (Block){narrow, NULL, keep_finite_narrow(block.narrow, block.count, narrow)};
}

INLINE Sums scan(Block block, double pivot) {
    /* Zero is the usual pivot, and lets the compiler shorten the loop. */
    if (block.wide && pivot == 0) return scan_wide(block.wide, block.count, 0);
    if (block.wide) return scan_wide(block.wide, block.count, pivot);
    if (pivot == 0) return scan_narrow(block.narrow, block.count, 0);
    return scan_narrow(block.narrow, block.count, pivot);
}

INLINE double nearest_to_zero(double low, double high) {
    return low > 0 ? low : high < 0 ? high : 0;
}

/* The sums of the finite values times `unit`, about a pivot from the first of them. */
INLINE Sums measure(const Source *source, double unit, double *pivot, Scratch *scratch) {
    Sums total = {INFINITY, -INFINITY, 0, 0, 0, 0, 0};
    for (uint64_t start = 0; start < source->count; start += BLOCK) {
        Block block = load(source, start, scratch);
        if (unit != 1) {
            for (int i = 0; i < block.count; i++) scratch->wide[i] = block.wide[i] * unit;
            block.wide = scratch->wide;
        }
        Sums sums = scan(block, *pivot);
        if (!isfinite(sums.sum_abs)) sums = scan(block = finite_part(block, scratch), *pivot);
        if (total.count == 0 && sums.count > 0) {
            *pivot = nearest_to_zero(sums.low, sums.high);
            if (*pivot != 0) sums = scan(block, *pivot);
        }
        add(&total, sums);
    }
    return total;
}

INLINE void describe(const Source *source, double *row, Scratch *scratch) {
    Sums sums;
    for (double unit = 1, pivot = 0;; pivot = 0) {
        sums = measure(source, unit, &pivot, scratch);
        if (unit == 1) {
            row[LOW] = sums.low, row[HIGH] = sums.high, row[NON_ZERO] = sums.non_zero;
            row[FINITE] = sums.count, row[NON_FINITE] = (double)source->count - sums.count;
            if (sums.count == 0) return;
            /* Only float64 can be so extreme that its squares overflow or vanish. */
            double peak = fmax(-sums.low, sums.high);
            unit = peak > 1e120 ? 0x1p-600 : peak > 0 && peak < 1e-120 ? 0x1p600 : 1;
            if (unit != 1) continue;
        }
        double offset = sums.sum / sums.count;
        row[MEAN] = (pivot + offset) / unit;
        row[MEAN_ABS] = sums.sum_abs / sums.count / unit;
        row[STD] = sqrt(fmax(sums.squares / sums.count - offset * offset, 0)) / unit;
        return;
    }
}

/* The edges of records.histogram_edges, with the same roundings. */
static void lay_out(Grid *grid, double low, double high, int bins) {
    double peak = fmax(fabs(low), fabs(high)), unit = peak > 1e300 ? 0.5 : 1;
    double step = (high * unit - low * unit) / bins;
    for (int i = 0; i <= bins; i++) {
        /* Kept from a fused multiply and add. */
        volatile double distance = i * step;
        grid->edges[i] = (distance + low * unit) / unit;
    }
    grid->bins = bins;
    for (grid->bits = 24; bins > 1 << (24 - grid->bits);) grid->bits--;
    grid->scale = (1 << grid->bits) / step;
    /* Places are sound if they fit in a float, and the edges' own rounding is far below one. */
    grid->is_ordinary = peak < 1e37 && grid->scale < 1e37 && peak * grid->scale < 0.25 / DBL_EPSILON;
}

/* An increment is the slowest part, so where it pays, one counts two values in a square table. */
INLINE void count_bins(const Source *source, int has_non_finite, double *counts, Scratch *scratch) {
    const Grid *grid = &scratch->grid;
    const int bins = grid->bins, bits = grid->bits;
    const int is_paired = bins <= MAX_PAIRED_BINS && source->count >= 8 * BLOCK;
    const int slots = is_paired ? MAX_PAIRED_BINS * bins : bins;
    uint32_t *table = scratch->counts;
    int32_t *places = scratch->places;
    /* One counter's increments wait for each other, so pairs in zero's bin take turns at spares. */
    const int zero = search(grid, 0), zeros = zero * MAX_PAIRED_BINS + zero;
    /* In stretches that 32 bits can count. */
    for (uint64_t start = 0; start < source->count;) {
        memset(table, 0, slots * sizeof *table);
        memset(table + PAIRS, 0, SPARES * sizeof *table);
        for (int blocks = 0; blocks < 1 << 20 && start < source->count; blocks++, start += BLOCK) {
            Block block = load(source, start, scratch);
            if (has_non_finite) block = finite_part(block, scratch);
            if (block.wide) place_wide(block.wide, block.count, grid, places);
            else place_narrow(block.narrow, block.count, grid, places);
            if (!is_paired) {
                for (int i = 0; i < block.count; i++) table[places[i] >> bits]++;
                continue;
            }
            int half = block.count / 2;
            for (int i = 0; i < half; i++) {
                int first = places[i] >> bits, second = places[half + i] >> bits;
                int pair = first * MAX_PAIRED_BINS + second;
                scratch->pairs[i] = (uint16_t)(pair == zeros ? PAIRS + (i & (SPARES - 1)) : pair);
            }
#pragma GCC unroll 8
            for (int i = 0; i < half; i++) table[scratch->pairs[i]]++;
            if (block.count % 2) counts[places[2 * half] >> bits]++;
        }
        for (int i = 0; i < SPARES; i++) counts[zero] += 2.0 * table[PAIRS + i];
        uint32_t seconds[MAX_PAIRED_BINS] = {0};
        for (int bin = 0; bin < bins; bin++) {
            uint32_t firsts = is_paired ? 0 : table[bin];
            for (int second = 0; is_paired && second < MAX_PAIRED_BINS; second++) {
                firsts += table[bin * MAX_PAIRED_BINS + second];
                seconds[second] += table[bin * MAX_PAIRED_BINS + second];
            }
            counts[bin] += firsts;
        }
        for (int bin = 0; is_paired && bin < bins; bin++) counts[bin] += seconds[bin];
    }
}

INLINE void reduce(const Source *source, const double *range, int bins, Scratch *scratch) {
    double *row = scratch->row;
    describe(source, row, scratch);
    if (isnan(range[0])) range = row + LOW;
    if (bins && row[FINITE] > 0 && range[0] < range[1]) {
        lay_out(&scratch->grid, range[0], range[1], bins);
        count_bins(source, row[NON_FINITE] > 0, row + BINS, scratch);
    }
}

/* The same code, compiled for any processor and for those with wider vectors. */
static void reduce_baseline(const Source *source, const double *range, int bins, Scratch *scratch) {
    reduce(source, range, bins, scratch);
}

INLINE double norm(const Source *source, Scratch *scratch) {
    static const float zeros[BLOCK];
    double squares = 0;
    for (uint64_t start = 0; start < source->count; start += BLOCK) {
        Block block = load(source, start, scratch);
        double part = block.wide ? 0 : squares_narrow(block.narrow, block.count);
        /* Most of an embedding's gradient is zeros. */
        if (block.narrow && part == 0 && !memcmp(block.narrow, zeros, block.count * sizeof *zeros))
            continue;
        /* Again in double, where floats' squares may have overflowed or vanished. */
        if (!(part > 1e-25 && part < INFINITY)) {
            if (block.narrow)
                for (int i = 0; i < block.count; i++) scratch->wide[i] = block.narrow[i];
            part = squares_wide(block.wide ? block.wide : scratch->wide, block.count);
        }
        squares += part;
    }
    return sqrt(squares);
}

static double norm_baseline(const Source *source, Scratch *scratch) { return norm(source, scratch); }

#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("avx2,fma")))
static double norm_avx2(const Source *source, Scratch *scratch) { return norm(source, scratch); }
__attribute__((target("avx2,fma")))
static void reduce_avx2(const Source *source, const double *range, int bins, Scratch *scratch) {
    reduce(source, range, bins, scratch);
}
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define reduce_avx2 reduce_baseline
#define norm_avx2 norm_baseline
#define HAS_AVX2 0
#endif

/* The range of the bins is NaN where it is to be that of the values. */
static PyObject *reduce_to_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Source source;
    double range[2];
    int bins, wants_avx2;
    if (!PyArg_ParseTuple(arguments, "KKKiiddp", &source.values, &source.minus, &source.count,
                          &source.dtype, &bins, range, range + 1, &wants_avx2))
        return NULL;
    if (bins < 0 || bins > MAX_BINS) return PyErr_Format(PyExc_ValueError, "%d bins", bins);
    Scratch *scratch = PyMem_Malloc(sizeof *scratch);
    if (!scratch) return PyErr_NoMemory();
    Py_ssize_t bytes = (BINS + bins) * (Py_ssize_t)sizeof(double);
    memset(scratch->row, 0, bytes);
    /* Getting the interpreter back may take longer than a small tensor does. */
    PyThreadState *state = source.count > 1 << 20 ? PyEval_SaveThread() : NULL;
    (wants_avx2 && HAS_AVX2 ? reduce_avx2 : reduce_baseline)(&source, range, bins, scratch);
    if (state) PyEval_RestoreThread(state);
    PyObject *row = PyBytes_FromStringAndSize((const char *)scratch->row, bytes);
    PyMem_Free(scratch);
    return row;
}

/* Takes the tensors' addresses, then counts, then dtypes, as 64-bit integers. Gives doubles. */
static PyObject *norms_to_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *table;
    Py_ssize_t bytes;
    int wants_avx2;
    uint64_t entry[3];
    if (!PyArg_ParseTuple(arguments, "y#p", &table, &bytes, &wants_avx2)) return NULL;
    Py_ssize_t tensors = bytes / (Py_ssize_t)sizeof entry;
    Scratch *scratch = PyMem_Malloc(sizeof *scratch);
    if (!scratch) return PyErr_NoMemory();
    PyObject *result = PyBytes_FromStringAndSize(NULL, tensors * (Py_ssize_t)sizeof(double));
    for (Py_ssize_t i = 0; result && i < tensors; i++) {
        for (int j = 0; j < 3; j++) memcpy(entry + j, table + (j * tensors + i) * 8, 8);
        Source source = {entry[0], 0, entry[1], (int)entry[2]};
        double found = (wants_avx2 && HAS_AVX2 ? norm_avx2 : norm_baseline)(&source, scratch);
        memcpy(PyBytes_AsString(result) + i * sizeof found, &found, sizeof found);
    }
    PyMem_Free(scratch);
    return result;
}

static PyObject *has_avx2(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(HAS_AVX2);
}

static PyMethodDef methods[] = {
    {"reduce", reduce_to_bytes, METH_VARARGS, NULL},
    {"norms", norms_to_bytes, METH_VARARGS, NULL},
    {"has_avx2", has_avx2, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module); }

/* The loops over one block of values. kernel.c includes this twice, with REAL as float and double. */

/* `pivot` is subtracted before squaring, so that the variance survives a large mean. */
INLINE Sums TYPED(scan)(const REAL *x, int count, double pivot) {
    /* A lane for each place in a vector, as a compiler may not reorder floating-point work. */
    REAL low[LANES], high[LANES];
    double sum[LANES] = {0}, squares[LANES] = {0}, sum_abs[LANES] = {0};
    int non_zero[LANES] = {0}, done = 0;
    for (int j = 0; j < LANES; j++) low[j] = INFINITY, high[j] = -INFINITY;
    for (; done + 2 * LANES <= count; done += 2 * LANES) {
        PREFETCH((const void *)((uintptr_t)(x + done) + AHEAD));
#pragma omp simd
        for (int j = 0; j < LANES; j++) {
            REAL a = x[done + j], b = x[done + LANES + j];
            REAL lower = a < b ? a : b, higher = a > b ? a : b;
            low[j] = lower < low[j] ? lower : low[j];
            high[j] = higher > high[j] ? higher : high[j];
            non_zero[j] += (a != 0) + (b != 0);
            double first = a, second = b;
            sum_abs[j] += fabs(first) + fabs(second);
            first -= pivot, second -= pivot;
            sum[j] += first + second;
            squares[j] += first * first + second * second;
        }
    }
    Sums sums = {INFINITY, -INFINITY, done, 0, 0, 0, 0};
    for (int j = 0; j < LANES; j++)
        add(&sums, (Sums){low[j], high[j], 0, non_zero[j], sum[j], squares[j], sum_abs[j]});
    for (; done < count; done++) {
        double value = x[done], centred = value - pivot;
        add(&sums, (Sums){value, value, 1, value != 0, centred, centred * centred, fabs(value)});
    }
    return sums;
}

/* A lane has few enough terms for its own precision. */
INLINE double TYPED(squares)(const REAL *x, int count) {
    REAL lanes[4 * LANES] = {0};
    double total = 0;
    int done = 0;
    for (; done + 4 * LANES <= count; done += 4 * LANES) {
#pragma omp simd
        for (int j = 0; j < 4 * LANES; j++) lanes[j] += x[done + j] * x[done + j];
    }
    for (int j = 0; j < 4 * LANES; j++) total += lanes[j];
    for (; done < count; done++) total += (double)x[done] * x[done];
    return total;
}

/* Returns how many there are. `finite` may be `x` itself. */
INLINE int TYPED(keep_finite)(const REAL *x, int count, REAL *finite) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        REAL value = x[i];
        finite[kept] = value;
        kept += isfinite(value) != 0;
    }
    return kept;
}

/* Each value's bin, in fixed point. Even if another thread changes them, it is a bin. */
INLINE void TYPED(place)(const REAL *x, int count, const Grid *grid, int32_t *places) {
    const int bits = grid->bits, fraction = (1 << bits) - 1;
    if (!grid->is_ordinary) {
        for (int i = 0; i < count; i++) places[i] = search(grid, x[i]) << bits;
        return;
    }
    const REAL low = (REAL)grid->edges[0], scale = (REAL)grid->scale;
    const int32_t last = (grid->bins << bits) - 1;
    int32_t nearest = fraction;
#pragma omp simd reduction(min : nearest)
    for (int i = 0; i < count; i++) {
        int32_t place = (int32_t)((x[i] - low) * scale + LIFT);
        /* Nothing lies under the first edge, so nothing is near it. */
        place = place > 2 * LIFT ? place : 2 * LIFT;
        places[i] = place = place < last ? place : last;
        nearest = (place & fraction) < nearest ? place & fraction : nearest;
    }
    if (nearest >= 2 * LIFT) return;
    /* The lift has put these just above an edge, which they may not have reached. */
    uint8_t is_near[BLOCK + 1];
    for (int i = 0; i < count; i++) is_near[i] = (places[i] & fraction) < 2 * LIFT;
    for (const uint8_t *at = is_near; (at = memchr(at, 1, is_near + count - at)); at++) {
        ptrdiff_t i = at - is_near;
        places[i] -= (x[i] < grid->edges[places[i] >> bits]) << bits;
    }
}

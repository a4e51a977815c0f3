void add_with_long_path(const float *x, const float *y, float *out, int k) {
    for (int i = 0; i < k; i++) out[i] = x[i] + y[i];
    if (k > 1 << 30)
        out[0] = 0; /* unreached */
}

/* A CUDA driver whose every call succeeds at once, for gpu_host.py. cuda-bindings asks it for each entry point. */
#include <string.h>

static int succeed(void) { return 0; }

static int answer_zero(int *value) { return *value = 0; }

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = (void *)succeed;
    if (!strcmp(name, "cuFuncGetAttribute")) *function = (void *)answer_zero;
    if (!strcmp(name, "cuDriverGetVersion")) *function = (void *)cuDriverGetVersion;
    if (status) *status = 0;
    return 0;
}

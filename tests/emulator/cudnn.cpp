// A stand-in for the few functions of cuDNN that miniflow calls, with their signatures and their formulas.
extern "C" double exp(double) noexcept;
extern "C" int library_call(void* stream);  // of driver.cpp

struct Descriptor { int type, size; };
enum { SUCCESS, BAD_PARAM = 2000, EXECUTION_FAILED = 5000 };

static double get(const Descriptor* d, const void* at, int i) { return d->type ? ((double*)at)[i] : ((float*)at)[i]; }

static void put(const Descriptor* d, void* at, int i, double value) {
    if (d->type) ((double*)at)[i] = value;
    else ((float*)at)[i] = value;
}

static bool is_plain(void* handle, int algorithm, int mode, const Descriptor* d, const void* alpha, const void* beta) {
    return handle && algorithm == 1 && mode == 0 && get(d, alpha, 0) == 1 && get(d, beta, 0) == 0;
}

extern "C" {

int cudnnCreate(void** handle) { return *handle = new void*(), SUCCESS; }
int cudnnSetStream(void* handle, void* stream) { return handle ? *(void**)handle = stream, SUCCESS : BAD_PARAM; }
int cudnnCreateTensorDescriptor(Descriptor** d) { return *d = new Descriptor, SUCCESS; }

int cudnnSetTensor4dDescriptor(Descriptor* d, int format, int type, int n, int c, int h, int w) {
    *d = {type, c * h * w};
    return format == 0 && (type == 0 || type == 1) && n == 1 && d->size > 0 ? SUCCESS : BAD_PARAM;
}

int cudnnSoftmaxForward(void* handle, int algorithm, int mode, const void* alpha, const Descriptor* d,
                        const void* x, const void* beta, const Descriptor* of_y, void* y) {
    if (!is_plain(handle, algorithm, mode, d, alpha, beta)) return BAD_PARAM;
    if (library_call(*(void**)handle)) return EXECUTION_FAILED;
    double top = get(d, x, 0), total = 0;
    for (int i = 0; i < d->size; ++i) top = get(d, x, i) > top ? get(d, x, i) : top;
    for (int i = 0; i < d->size; ++i) total += exp(get(d, x, i) - top);
    for (int i = 0; i < d->size; ++i) put(of_y, y, i, exp(get(d, x, i) - top) / total);
    return SUCCESS;
}

int cudnnSoftmaxBackward(void* handle, int algorithm, int mode, const void* alpha, const Descriptor* d,
                         const void* y, const Descriptor* of_dy, const void* dy, const void* beta,
                         const Descriptor* of_dx, void* dx) {
    if (!is_plain(handle, algorithm, mode, d, alpha, beta)) return BAD_PARAM;
    if (library_call(*(void**)handle)) return EXECUTION_FAILED;
    double dot = 0;
    for (int i = 0; i < d->size; ++i) dot += get(d, y, i) * get(of_dy, dy, i);
    for (int i = 0; i < d->size; ++i) put(of_dx, dx, i, get(d, y, i) * (get(of_dy, dy, i) - dot));
    return SUCCESS;
}
}

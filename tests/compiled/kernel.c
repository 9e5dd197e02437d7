/* Valid as C and as C++. */
#include "middleware.h"

#ifdef __cplusplus
extern "C"
#endif
int shift(mw_request *halo, double *padded, int cells, int steps) {
    for (int step = 0; step < steps; step++) {
        if (mw_start(halo) || mw_wait(halo)) return step;
        for (int k = cells; k > 0; k--) padded[k] = padded[k - 1];
    }
    return steps;
}

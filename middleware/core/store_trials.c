#include "store_trials.h"
#include "clock.h"
#include "nontemporal.h"

#include <stdatomic.h>

double copy_for_trial(const StoreTrials *self, char *to, const char *from, size_t bytes) {
    const double began = is_on_trial(self) ? now() : 0;
    goes_nontemporal(self) ? nontemporal_copy(to, from, (ptrdiff_t)bytes) : copy_bytes(to, from, bytes);
    if (!is_on_trial(self)) return 0;
    atomic_thread_fence(memory_order_seq_cst); /* the stores count too */
    return now() - began;
}

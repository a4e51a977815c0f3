/* Makes many calls for one request. call_queue.py writes them. */
#include "calls.h"

/* An argument of the kind 'r' is the number of an earlier call, and stands for its result. */
void parity_call_all(request *queue, int64_t count, slot *results) {
    for (int64_t i = 0; i < count; i++) {
        request *asked = &queue[i];
        const char *kinds = asked->signature + 1;
        for (int argument = 0; kinds[argument]; argument++) {
            if (kinds[argument] == 'r') asked->constants[argument] = results[asked->constants[argument].integer];
        }
        reply found = {0};
        call_grid(asked, 0, 1, &found);
        results[i] = found.result;
    }
}

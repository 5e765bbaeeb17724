/* A filter of _kernels.c as _reads.c receives it: in a bytes object that starts with these
 * functions and goes on with their settings. They take a thread's own copy of that object. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
    /* Tells the size of the result, or 0 if there is none. */
    size_t (*run)(void *self, const uint8_t *from, size_t size, uint8_t *to, size_t space);
    /* Frees what `run` has allocated. */
    void (*finish)(void *self);
} Decoder;

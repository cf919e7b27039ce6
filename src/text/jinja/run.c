#include "text/jinja/run.h"

#include "text/template.h"

enum {
    BYTES_PER_STEP = 64
};

bool run_protected(struct run *run, void (*work)(struct run *run, void *context), void *context,
                   struct error *err) {
    run->err = err;
    if (setjmp(run->escape))
        return false;
    work(run, context);
    return true;
}

void run_stop(struct run *run) {
    if (run->line)
        error_prefix(run->err, "line %d", run->line);
    longjmp(run->escape, 1);
}

void *run_alloc(struct run *run, size_t count, size_t size) {
    if (count > TEMPLATE_MAX_MEMORY_BYTES ||
        run->arena.total_bytes + count * size > TEMPLATE_MAX_MEMORY_BYTES)
        run_fail(run, "the template needs more than %d MiB of memory", TEMPLATE_MAX_MEMORY_BYTES >> 20);
    void *memory = arena_alloc(&run->arena, count, size);
    if (!memory) {
        error_set(run->err, ERROR_MEMORY, "out of memory");
        run_stop(run);
    }
    return memory;
}

void run_steps(struct run *run, size_t steps) {
    run->steps += (int64_t)steps;
    if (run->steps > TEMPLATE_MAX_STEPS)
        run_fail(run, "the template takes more than %d steps", TEMPLATE_MAX_STEPS);
}

void run_scan(struct run *run, size_t bytes) {
    run_steps(run, 1 + bytes / BYTES_PER_STEP);
}

void run_enter(struct run *run) {
    run_steps(run, 1);
    if (++run->depth > TEMPLATE_MAX_DEPTH)
        run_fail(run, "nested more than %d deep", TEMPLATE_MAX_DEPTH);
}

void run_leave(struct run *run) {
    run->depth--;
}

// What this machine can do at best, on all of a pool's threads. Each figure is the best of many short trials.
#pragma once

#include "base/pool.h"

struct peaks {
    double bytes; // a second, read from memory
    // Operations a second on registers alone, two for each multiply-add. 0 on a processor with no loop here.
    double int16, int8;
};

bool peaks_measure(struct pool *pool, struct peaks *peaks, struct error *err);

// Which frames of a video the model sees, and when they happen.
#pragma once

#include "media/video.h"
#include "prompt/options.h"

struct timeline {
    int frames;
    double fps;          // the mean rate
    const double *times; // [frames], borrowed; NULL at a constant rate
};

struct timeline timeline_of_video(const struct video *video);
double timeline_time(const struct timeline *timeline, int frame);

// How many frames to take from a file: from 1 to timeline->frames.
int timeline_sample_count(const struct timeline *timeline, const struct model_config *config,
                          const struct media_options *options);
// Spreads `count` frames evenly in time; at a constant rate these are transformers' indices.
// `indices` ascend, and repeat only for models that take the frames to be equally far apart.
void timeline_sample(const struct timeline *timeline, const struct model_config *config, int count,
                     int *indices);

// The input of `qvl batch`, in either form, as one job for each line of output. Functions that fail
// have printed why.
#pragma once

#include <sys/stat.h>

#include "base/records.h"
#include "cli/message.h"

struct job {
    char *request;              // JSON, from malloc; NULL when the input is at fault
    qvl_error error;            // then says how
    typeof(qvl_submit) *submit; // for its kind
    json_t *labels;             // members for the output line, such as custom_id
    int64_t line;               // of the requests file; 0 with --prompt
    double fraction;            // of the input that is done once this is; 0 when the input's size is unknown
};

struct jobs {
    const struct call *call;

    // From a requests file.
    struct records records; // its fd is -1 with --prompt
    struct stat file_info;

    // With --prompt.
    struct conversation question;
    int files_started;
    json_t *file_parts; // of the last file that was started
    size_t parts_started;
};

// Opens or checks every input file. Close `jobs` even on failure.
bool jobs_open(struct jobs *jobs, const struct call *call);
void jobs_close(struct jobs *jobs);

// Whether `path` is one of the input files, by any name.
bool jobs_read_from(const struct jobs *jobs, const char *path);
// Writes 16 hex digits that identify the input as a whole, or nothing for a pipe.
bool jobs_identify(const struct jobs *jobs, char hex[17]);

// Never waits for input. After NEXT_READY the caller owns `job`.
enum next jobs_next(struct jobs *jobs, const qvl_engine *engine, struct job *job);
void job_free(struct job *job);

#include "cli/jobs.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool open_requests(struct jobs *jobs, const char *path) {
    bool is_stdin = strcmp(path, "-") == 0;
    jobs->records.name = is_stdin ? "standard input" : path;
    jobs->records.fd = is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (jobs->records.fd < 0 || fstat(jobs->records.fd, &jobs->file_info) != 0)
        return console_fail_errno("%s", jobs->records.name);
    if (S_ISDIR(jobs->file_info.st_mode))
        return console_fail("%s is a folder, not a file of requests", path);
    if (records_are_binary(jobs->records.fd))
        return console_fail(
            "%s: this is not UTF-8 text; save the requests as UTF-8, or use --prompt for pictures",
            jobs->records.name);
    // A pipe has no folder of its own, whatever its name.
    if (is_stdin || !S_ISREG(jobs->file_info.st_mode) || strcmp(path, "/dev/stdin") == 0)
        return true;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    return !strchr(path, '/') || call_set_option(jobs->call, "media_folder", dirname(copy));
}

bool jobs_open(struct jobs *jobs, const struct call *call) {
    *jobs = (struct jobs){.call = call, .records.fd = -1};
    if (!call->prompt)
        return open_requests(jobs, call->operands[0]);
    for (int i = 0; i < call->operand_count; i++)
        if (!message_check_source(call->operands[i]))
            return false;
    return conversation_start(&jobs->question, call, call->prompt);
}

void jobs_close(struct jobs *jobs) {
    if (jobs->records.fd >= 0)
        close(jobs->records.fd);
    records_free(&jobs->records);
    conversation_free(&jobs->question);
    json_decref(jobs->file_parts);
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool jobs_read_from(const struct jobs *jobs, const char *path) {
    struct stat target, input;
    if (stat(path, &target) != 0 || !S_ISREG(target.st_mode))
        return false;
    if (!jobs->call->prompt)
        return is_same_file(&target, &jobs->file_info);
    for (int i = 0; i < jobs->call->operand_count; i++)
        if (stat(jobs->call->operands[i], &input) == 0 && is_same_file(&target, &input))
            return true;
    return false;
}

// FNV-1a. It guards against slips, not against forgery.
static void hash_bytes(uint64_t *hash, const char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        *hash = (*hash ^ (unsigned char)bytes[i]) * 0x100000001b3;
}

bool jobs_identify(const struct jobs *jobs, char hex[17]) {
    const struct call *call = jobs->call;
    uint64_t hash = 0xcbf29ce484222325;
    hex[0] = '\0';
    if (call->prompt) {
        hash_bytes(&hash, call->prompt, strlen(call->prompt) + 1);
        for (int i = 0; i < call->operand_count; i++)
            hash_bytes(&hash, call->operands[i], strlen(call->operands[i]) + 1);
    } else if (S_ISREG(jobs->file_info.st_mode)) {
        char block[1 << 16];
        ssize_t count;
        for (off_t at = 0; (count = pread(jobs->records.fd, block, sizeof block, at)) > 0; at += count)
            hash_bytes(&hash, block, (size_t)count);
        if (count < 0)
            return console_fail_errno("%s", jobs->records.name);
    } else {
        return true;
    }
    snprintf(hex, 17, "%016llx", (unsigned long long)hash);
    return true;
}

void job_free(struct job *job) {
    free(job->request);
    json_decref(job->labels);
}

// ---- From a requests file

static json_t *refuse(struct job *job, const char *format, ...) PRINTF_LIKE(2, 3);
static json_t *refuse(struct job *job, const char *format, ...) {
    va_list args;
    va_start(args, format);
    job->error.status = QVL_ERROR_INVALID;
    vsnprintf(job->error.message, sizeof job->error.message, format, args);
    va_end(args);
    return NULL;
}

static const struct {
    const char *url;
    typeof(qvl_submit) *submit;
} CALLS[] = {
    {"/v1/chat/completions", qvl_submit},     {"/v1/completions", qvl_submit_completion},
    {"/v1/embeddings", qvl_submit_embedding}, {"/v1/rerank", qvl_submit_rerank},
    {"/classify", qvl_submit_classify},
};

// The request in one of OpenAI's batch envelopes, borrowed.
static json_t *open_envelope(struct job *job, json_t *envelope) {
    const char *method = "POST", *url = "/v1/chat/completions";
    json_t *body;
    json_error_t why;
    if (json_unpack_ex(envelope, &why, JSON_STRICT, "{so s?s s?s}", "body", &body, "method", &method, "url",
                       &url) != 0)
        return refuse(job, "a batch envelope holds custom_id, method, url and body: %s", why.text);
    for (size_t i = 0; strcmp(method, "POST") == 0 && i < COUNT_OF(CALLS); i++) {
        if (strcmp(url, CALLS[i].url) == 0) {
            job->submit = CALLS[i].submit;
            return body;
        }
    }
    return refuse(job,
                  "a batch envelope must POST to /v1/chat/completions, /v1/completions, /v1/embeddings, "
                  "/v1/rerank or /classify, not %s %s",
                  method, url);
}

static bool read_record(struct job *job, struct record *record) {
    struct error err;
    json_t *value = record_parse(record, &err), *request = value ? value : refuse(job, "%s", err.message);
    job->line = record->line;
    json_t *custom_id = json_object_get(value, "custom_id");
    bool ok = !custom_id || json_object_set(job->labels, "custom_id", custom_id) == 0;
    json_object_del(value, "custom_id");
    if (json_object_get(value, "body"))
        request = open_envelope(job, value);
    if (request) {
        json_object_del(request, "stream");
        job->request = json_dumps(request, JSON_COMPACT | JSON_ENCODE_ANY);
        ok = ok && job->request;
    }
    json_decref(value);
    return ok || console_fail_memory();
}

static enum next next_request(struct jobs *jobs, struct job *job) {
    struct record record;
    struct error err;
    enum next next = records_next(&jobs->records, &record, &err);
    if (next == NEXT_FAILED)
        console_fail("%s", err.message);
    if (next != NEXT_READY)
        return next;
    if (S_ISREG(jobs->file_info.st_mode) && jobs->file_info.st_size > 0)
        job->fraction = (double)jobs->records.offset / (double)jobs->file_info.st_size;
    return read_record(job, &record) ? NEXT_READY : NEXT_FAILED;
}

// ---- With --prompt

// Leaves no parts, and the job's error filled, for a file that cannot be split.
static bool start_file(struct jobs *jobs, const qvl_engine *engine, struct job *job) {
    const char *source = jobs->call->operands[jobs->files_started++];
    json_t *reference = message_reference(source);
    char *parts = qvl_split_file(engine, reference ? json_string_value(reference) : source, &job->error);
    json_decref(reference);
    json_decref(jobs->file_parts);
    jobs->file_parts = parts ? json_loads(parts, 0, NULL) : json_array();
    jobs->parts_started = 0;
    qvl_free(parts);
    return jobs->file_parts || console_fail_memory();
}

static bool label_part(struct job *job, const char *source, json_t *page) {
    json_t *file = message_label(source);
    json_t *id = page && file
                     ? json_sprintf("%s#page=%lld", json_string_value(file), json_integer_value(page))
                     : json_incref(file);
    json_t *labels = json_pack("{so so sO*}", "custom_id", id, "file", file, "page", page);
    return json_object_update_new(job->labels, labels) == 0 || console_fail_memory();
}

static enum next next_part(struct jobs *jobs, const qvl_engine *engine, struct job *job) {
    const struct call *call = jobs->call;
    if (jobs->parts_started >= json_array_size(jobs->file_parts)) {
        if (jobs->files_started == call->operand_count)
            return NEXT_END;
        if (!start_file(jobs, engine, job))
            return NEXT_FAILED;
    }
    json_t *part = json_array_get(jobs->file_parts, jobs->parts_started++);
    double within = part ? (double)jobs->parts_started / (double)json_array_size(jobs->file_parts) : 1;
    job->fraction = (jobs->files_started - 1 + within) / call->operand_count;
    if (!label_part(job, call->operands[jobs->files_started - 1], json_object_get(part, "pages")))
        return NEXT_FAILED;
    if (!part)
        return NEXT_READY;
    json_array_clear(jobs->question.parts);
    if (json_array_append(jobs->question.parts, part) == 0 || console_fail_memory())
        job->request = conversation_request(&jobs->question, false);
    return job->request ? NEXT_READY : NEXT_FAILED;
}

enum next jobs_next(struct jobs *jobs, const qvl_engine *engine, struct job *job) {
    *job = (struct job){.submit = qvl_submit, .labels = json_object()};
    enum next next = NEXT_FAILED;
    if (job->labels || console_fail_memory())
        next = jobs->call->prompt ? next_part(jobs, engine, job) : next_request(jobs, job);
    if (next != NEXT_READY)
        job_free(job);
    return next;
}

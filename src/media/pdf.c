#include "media/pdf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "media/decoders.h"
#include "media/document.h"
#include "media/process.h"

enum {
    TIMEOUT_SECONDS = 120,
    MAX_INFO_BYTES = 1 << 20,
    POINTS_PER_INCH = 72,
};

static const char PACKAGE[] = "Poppler (poppler-utils)";

// Poppler draws what it can of a damaged page and exits with 0, so its log decides. Rebuilding the
// cross-reference table loses nothing, and many writers make that necessary.
static bool finish(struct process *process, bool ok, struct error *err) {
    if (!process_finish(process, ok, err))
        return false;
    if (strstr(process->log, "Incorrect password"))
        return fail(err, ERROR_UNSUPPORTED, "the PDF needs a password; save a copy without one");
    char *rest;
    for (char *line = strtok_r(process->log, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        if (strstr(line, "Error") && !strcasestr(line, "xref"))
            return fail(err, ERROR_INVALID, "the PDF is corrupt, or cannot be drawn in full (%s)", line);
    return process->exited_well || fail(err, ERROR_INVALID, "%s cannot read the PDF", process->program);
}

// Reads `count` numbers, apart by " x ", that follow `label` in pdfinfo's report on one page.
static bool read_info(double *numbers, int count, const struct source *source, const char *page,
                      const char *label, struct error *err) {
    const char *argv[] = {"pdfinfo", "-f", page, "-l", page, PROCESS_INPUT, NULL};
    struct process process;
    struct buffer info = {0};
    bool ok = process_start(&process, argv, PACKAGE, source, TIMEOUT_SECONDS, err) &&
              finish(&process, process_read_all(&process, MAX_INFO_BYTES, &info, err), err);
    char *value = NULL; // the last match: the title and the other free text come first
    for (char *match = info.data; ok && match && (match = strstr(match, label));)
        value = match += strlen(label);
    for (int i = 0; value && i < count; i++) {
        numbers[i] = strtod(value + (*value == 'x'), NULL);
        value += strcspn(value, "x");
    }
    buffer_free(&info);
    return ok && (value || fail_damaged(err, "PDF", "pdfinfo finds no page"));
}

// Poppler would rebuild what is left of a truncated file.
static bool has_end_marker(const struct source *source) {
    char tail[4096];
    size_t size = source_peek(source, MAX(0, source->size - (int64_t)sizeof tail), tail, sizeof tail);
    return memmem(tail, size, "%%EOF", 5);
}

bool pdf_count_pages(const struct source *source, int *page_count, struct error *err) {
    if (!has_end_marker(source))
        return fail_damaged(err, "PDF", ENDS_EARLY);
    double count;
    if (!read_info(&count, 1, source, "1", "Pages:", err))
        return false;
    if (!(count >= 1 && count <= DOCUMENT_MAX_PAGES))
        return fail(err, ERROR_INVALID, "the PDF has %.0f pages; the limit is %d", count, DOCUMENT_MAX_PAGES);
    *page_count = (int)count;
    return true;
}

// pdftoppm would allocate the whole bitmap before it told us the size.
static bool check_page_size(const struct source *source, const char *page, int dpi, struct error *err) {
    char label[32];
    snprintf(label, sizeof label, " %s size:", page);
    double points[2];
    if (!read_info(points, 2, source, page, label, err))
        return false;
    int64_t pixels[2];
    for (int i = 0; i < 2; i++)
        pixels[i] = (int64_t)fmin(ceil(fabs(points[i]) * dpi / POINTS_PER_INCH), INT32_MAX);
    return image_check_size(pixels[1], pixels[0], err) || fail_within(err, "at %d dpi", dpi);
}

bool pdf_render(struct image *image, const struct source *source, int page, int dpi, struct error *err) {
    char number[16], resolution[16];
    snprintf(number, sizeof number, "%d", page + 1);
    snprintf(resolution, sizeof resolution, "%d", dpi);
    const char *argv[] = {"pdftoppm", "-cropbox", "-r",   resolution,    "-f",
                          number,     "-l",       number, PROCESS_INPUT, NULL};
    struct process process;
    return check_page_size(source, number, dpi, err) &&
           process_start(&process, argv, PACKAGE, source, TIMEOUT_SECONDS, err) &&
           finish(&process, process_read_image(&process, image, err), err) &&
           (image->rgb || fail_damaged(err, "PDF", "pdftoppm drew nothing"));
}

// Anything that is given as an image, seen as pages: a PDF or TIFF may have several, the rest have
// one. The format comes from the content. Errors name the source.
#pragma once

#include "media/resize.h"
#include "media/source.h"

enum {
    DOCUMENT_DEFAULT_DPI = 150,
    DOCUMENT_MAX_DPI = 2400,
    DOCUMENT_MAX_PAGES = 100000,
};

struct document;

// Counts the pages and decodes none. `source` must outlive the document.
struct document *document_open(const struct source *source, struct error *err);
void document_close(struct document *document); // accepts NULL
int document_page_count(const struct document *document);
// Whether the format has pages (PDF, TIFF), even if this file has only one.
bool document_is_paged(const struct document *document);

// Fills `sizes` for `count` pages from `first`, without drawing them. A page's sides may be swapped,
// or a pixel off. They are 0 where that cannot be told so: for a missing page, and for all but a PDF.
bool document_measure(const struct document *document, int first, int count, int dpi, struct extent *sizes,
                      struct error *err);

// `page` counts from 0. `dpi` matters only to a PDF; 0 means the default. The caller frees `image`
// after success. An animation gives its first frame, and `*frames` says how many it has, which the
// user should be told; a still has 1.
bool document_decode(struct document *document, int page, int dpi, struct image *image, int *frames,
                     struct error *err);

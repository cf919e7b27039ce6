// PDF pages, through Poppler's pdfinfo and pdftoppm.
#pragma once

#include "media/resize.h"
#include "media/source.h"

bool pdf_count_pages(const struct source *source, int *page_count, struct error *err);
// As document_measure.
bool pdf_measure(struct extent *sizes, const struct source *source, int first, int count, int dpi,
                 struct error *err);
// `page` counts from 0. The caller frees `image` even on failure.
bool pdf_render(struct image *image, const struct source *source, int page, int dpi, struct error *err);

// The pages of a TIFF file. Thumbnails and masks are not pages.
#pragma once

#include "media/decoders.h"

struct tiff_pages;

struct tiff_pages *tiff_open(const struct source *source, int *page_count, struct error *err);
void tiff_close(struct tiff_pages *pages); // accepts NULL
bool tiff_decode(struct picture *picture, struct tiff_pages *pages, int page, struct error *err);

// The bytes behind a URL. Both append to `out`, which the caller frees even on failure.
#pragma once

#include "media/source.h"

// The declared media type is ignored: content decides.
bool url_decode_data(const char *url, struct buffer *out, struct error *err);
bool url_download(const char *url, const struct source_policy *policy, struct buffer *out, struct error *err);

#include "base/hash.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

bool digest_compute(struct digest *out, const void *head, size_t head_bytes, const void *body,
                    size_t body_bytes, struct error *err) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
              EVP_DigestUpdate(context, head, head_bytes) && EVP_DigestUpdate(context, body, body_bytes) &&
              EVP_DigestFinal_ex(context, out->bytes, NULL);
    EVP_MD_CTX_free(context);
    return ok || fail_memory(err);
}

bool digest_equal(const struct digest *a, const struct digest *b) {
    return memcmp(a->bytes, b->bytes, sizeof a->bytes) == 0;
}

void digest_to_hex(const struct digest *digest, char hex[65]) {
    for (size_t i = 0; i < sizeof digest->bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest->bytes[i]);
}

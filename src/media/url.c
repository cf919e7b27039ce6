#include "media/url.h"

#include <curl/curl.h>
#include <pthread.h>
#include <string.h>
#include <strings.h>

#include "media/source.h"

enum {
    CONNECT_TIMEOUT_SECONDS = 15,
    STALL_TIMEOUT_SECONDS = 30,
    DOWNLOAD_TIMEOUT_SECONDS = 600,
    MAX_REDIRECTS = 8,
};

// Accepts the URL-safe alphabet too, white space anywhere, and missing padding.
static bool decode_base64(const char *text, size_t length, struct buffer *out, struct error *err) {
    static const char ALPHABET[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    int8_t values[256];
    memset(values, -1, sizeof values);
    for (int i = 0; i < 64; i++)
        values[(uint8_t)ALPHABET[i]] = (int8_t)i;
    values['-'] = 62;
    values['_'] = 63;

    char *end = buffer_extend(out, length / 4 * 3 + 3);
    if (!end)
        return fail_memory(err);
    uint32_t bits = 0;
    int bit_count = 0;
    size_t i = 0;
    for (; i < length; i++) {
        int8_t value = values[(uint8_t)text[i]];
        if (value < 0 && !strchr(" \t\r\n", text[i]))
            break;
        if (value < 0)
            continue;
        bits = bits << 6 | (uint32_t)value;
        if ((bit_count += 6) >= 8)
            *end++ = (char)(bits >> (bit_count -= 8));
    }
    buffer_truncate(out, (size_t)(end - out->data));
    if (i + strspn(text + i, "= \t\r\n") < length)
        return fail(err, ERROR_INVALID, "the base64 data is invalid at character %zu", i + 1);
    return bit_count < 6 || fail(err, ERROR_INVALID, "the base64 data is truncated");
}

bool url_decode_data(const char *url, struct buffer *out, struct error *err) {
    static const char MARK[] = ";base64,";
    const size_t mark_length = sizeof MARK - 1, header_length = strcspn(url, ",") + 1;
    if (header_length < mark_length || strncasecmp(url + header_length - mark_length, MARK, mark_length) != 0)
        return fail(err, ERROR_INVALID, "a data URL must have the form data:TYPE;base64,DATA");
    size_t length = strlen(url + header_length);
    if (length / 4 * 3 > SOURCE_MAX_BYTES)
        return fail(err, ERROR_INVALID, "the data is larger than the limit of %d bytes", SOURCE_MAX_BYTES);
    return decode_base64(url + header_length, length, out, err);
}

static size_t receive(char *data, size_t size, size_t count, void *user) {
    struct buffer *out = user;
    if (out->size + size * count > SOURCE_MAX_BYTES)
        return 0;
    buffer_append(out, data, size * count);
    return out->failed ? 0 : size * count;
}

static void allow_only_http(CURL *curl) {
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
}

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

bool url_download(const char *url, struct buffer *out, struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    CURL *curl = curl_easy_init();
    if (!curl)
        return fail_memory(err);
    char cause[CURL_ERROR_SIZE] = "";
    allow_only_http(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qvl/" QVL_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)DOWNLOAD_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)SOURCE_MAX_BYTES);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, out);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_cleanup(curl);

    if (out->failed)
        return fail_memory(err);
    if (code == CURLE_FILESIZE_EXCEEDED || code == CURLE_WRITE_ERROR)
        return fail(err, ERROR_INVALID, "the download is larger than the limit of %d bytes",
                    SOURCE_MAX_BYTES);
    if (code != CURLE_OK)
        return fail(err, ERROR_NETWORK, "cannot download: %s", *cause ? cause : curl_easy_strerror(code));
    return true;
}

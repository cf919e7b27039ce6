#include "media/url.h"

#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/http.h"
#include "media/address.h"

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

struct download {
    CURL *curl;
    const struct source_policy *policy;
    struct buffer *out;
    double deadline;
    bool refused_address;
    char cause[CURL_ERROR_SIZE];
};

// This sees the very address that is about to be connected to, however the name was spelt or resolved.
static curl_socket_t open_public_socket(void *user, curlsocktype purpose, struct curl_sockaddr *address) {
    (void)purpose;
    if (address_is_public(&address->addr))
        return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    ((struct download *)user)->refused_address = true;
    return CURL_SOCKET_BAD;
}

static bool configure(struct download *download) {
    CURL *curl = download->curl;
    allow_only_http(curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qvl/" QVL_VERSION);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)SOURCE_MAX_BYTES);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, download->out);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, download->cause);
    if (!download->policy->only_public || download->policy->only_hosts)
        return true;
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_public_socket);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, download);
    return curl_easy_setopt(curl, CURLOPT_PROXY, "") == CURLE_OK; // a proxy would connect for us, unseen
}

// By libcurl's own parser, so that the host that is checked is the one that is fetched from.
static bool has_listed_host(const char *url, const char *hosts) {
    CURLU *parts = curl_url();
    char *host = NULL;
    bool listed = parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
                  curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK && host_is_listed(host, hosts);
    curl_free(host);
    curl_url_cleanup(parts);
    return listed;
}

static bool fetch(struct download *download, const char *url, struct error *err) {
    if (download->policy->only_hosts && !has_listed_host(url, download->policy->only_hosts))
        return fail(err, ERROR_INVALID, "it leads to a host that is not among --allowed-media-domains");
    if (curl_easy_setopt(download->curl, CURLOPT_URL, url) != CURLE_OK)
        return fail(err, ERROR_INVALID, "the URL is too long");
    long left_ms = (long)((download->deadline - clock_seconds()) * 1000);
    curl_easy_setopt(download->curl, CURLOPT_TIMEOUT_MS, MAX(left_ms, 1));
    CURLcode code = curl_easy_perform(download->curl);
    if (download->out->failed)
        return fail_memory(err);
    if (code == CURLE_COULDNT_CONNECT && download->refused_address)
        return fail(err, ERROR_INVALID,
                    "it leads to a loopback, private or reserved address, which is not allowed unless "
                    "--allowed-media-domains names the host");
    if (code == CURLE_FILESIZE_EXCEEDED || code == CURLE_WRITE_ERROR)
        return fail(err, ERROR_INVALID, "the download is larger than the limit of %d bytes",
                    SOURCE_MAX_BYTES);
    return code == CURLE_OK || fail(err, ERROR_NETWORK, "cannot download: %s",
                                    *download->cause ? download->cause : curl_easy_strerror(code));
}

// Redirects are followed here, since libcurl shows the next host only once it has connected.
static bool follow(struct download *download, const char *url, struct error *err) {
    size_t start = download->out->size;
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        buffer_truncate(download->out, start);
        if (!fetch(download, url, err))
            return false;
        char *next = NULL;
        curl_easy_getinfo(download->curl, CURLINFO_REDIRECT_URL, &next);
        if (!next)
            return true;
        url = next;
    }
    return fail(err, ERROR_NETWORK, "cannot download: more than %d redirects", MAX_REDIRECTS);
}

bool url_download(const char *url, const struct source_policy *policy, struct buffer *out,
                  struct error *err) {
    struct download download = {.curl = http_client_create(),
                                .policy = policy,
                                .out = out,
                                .deadline = clock_seconds() + DOWNLOAD_TIMEOUT_SECONDS};
    bool ok = download.curl && configure(&download) ? follow(&download, url, err) : fail_memory(err);
    curl_easy_cleanup(download.curl);
    return ok;
}

/* What XLA passes to a handler of its foreign function interface, as far as xla.c reads it.
 * tests/frameworks/xla_frame.c checks each field against the header that jaxlib ships. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3, XLA_ASKS_VERSION = 1, XLA_UNKNOWN_ERROR = 2 };

/* Each struct of XLA's opens with its size, and with a list of extensions. */
typedef struct {
    size_t size;
    struct XlaExtension *extension;
} XlaHead;

typedef struct {
    XlaHead head;
    int major, minor;
} XlaVersion;

typedef struct {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

typedef struct XlaExtension {
    size_t size;
    int kind;
    void *next;
    XlaMetadata *metadata; /* for the handler to fill, if the kind is XLA_ASKS_VERSION */
} XlaExtension;

typedef struct {
    XlaHead head;
    const char *message;
    int code;
} XlaNewError;

typedef struct {
    XlaHead head;
    XlaVersion version;
    void *internal;
    void *(*make_error)(XlaNewError *);
} XlaApi;

typedef struct {
    XlaHead head;
    int dtype;
    char *data;
} XlaBuffer;

typedef struct {
    int dtype;
    void *value;
} XlaScalar;

typedef struct {
    XlaHead head;
    int64_t count;
    void *kinds;
    XlaBuffer **buffers;
} XlaBuffers;

typedef struct {
    XlaHead head;
    int64_t count;
    void *kinds, *names;
    XlaScalar **values;
} XlaAttributes;

typedef struct {
    XlaHead head;
    const XlaApi *api;
    void *context;
    int stage;
    XlaBuffers operands, results;
    XlaAttributes attributes;
} XlaFrame;

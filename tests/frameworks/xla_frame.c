/* Compiles only if our few declarations agree with the header that jaxlib ships. */
#include "xla_frame.h"

#include <xla/ffi/api/c_api.h>

#define SAME(ours, field, theirs, their_field)                                                 \
    _Static_assert(offsetof(ours, field) == offsetof(XLA_FFI_##theirs, their_field) &&         \
                       sizeof((ours *)0)->field == sizeof((XLA_FFI_##theirs *)0)->their_field, \
                   #ours "." #field)

SAME(XlaFrame, head.size, CallFrame, struct_size);
SAME(XlaFrame, head.extension, CallFrame, extension_start);
SAME(XlaFrame, api, CallFrame, api);
SAME(XlaFrame, operands.buffers, CallFrame, args.args);
SAME(XlaFrame, results.buffers, CallFrame, rets.rets);
SAME(XlaFrame, attributes.count, CallFrame, attrs.size);
SAME(XlaFrame, attributes.values, CallFrame, attrs.attrs);
SAME(XlaApi, version.major, Api, api_version.major_version);
SAME(XlaApi, make_error, Api, XLA_FFI_Error_Create);
SAME(XlaNewError, message, Error_Create_Args, message);
SAME(XlaNewError, code, Error_Create_Args, errc);
SAME(XlaBuffer, data, Buffer, data);
SAME(XlaScalar, value, Scalar, value);
SAME(XlaExtension, kind, Metadata_Extension, extension_base.type);
SAME(XlaExtension, metadata, Metadata_Extension, metadata);
SAME(XlaMetadata, version, Metadata, api_version);
SAME(XlaMetadata, version.major, Metadata, api_version.major_version);
SAME(XlaMetadata, version.minor, Metadata, api_version.minor_version);
SAME(XlaMetadata, traits, Metadata, traits);

_Static_assert(XLA_MAJOR == XLA_FFI_API_MAJOR, "version");
_Static_assert((int)XLA_ASKS_VERSION == (int)XLA_FFI_Extension_Metadata, "extension");
_Static_assert((int)XLA_UNKNOWN_ERROR == (int)XLA_FFI_Error_Code_UNKNOWN, "error code");

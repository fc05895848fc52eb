package(default_visibility = ["//visibility:public"])

# Each is linked whole, because the ops and the bindings find its symbols only when they are loaded.
[
    cc_library(
        name = name,
        srcs = glob([name + "/**/*.cc"]),
        hdrs = glob([name + "/**/*.h"]),
        linkstatic = True,
        deps = deps,
        alwayslink = True,
    )
    for name, deps in {
        "base": [],
        "disk": [":base"],
        "table": [":disk"],
        "serving": [":table"],
        "embedding": [":table"],
        "socket": [":base"],
        "net": [
            ":embedding",
            ":socket",
        ],
        "client": [":net"],
        "replication": [":net"],
        "server": [":replication"],
        "parsers": [":base"],
        "word2vec": [
            ":embedding",
            ":parsers",
        ],
    }.items()
]

cc_library(
    name = "core",
    linkopts = ["-ldl"],
    deps = [
        ":client",
        ":parsers",
        ":server",
        ":serving",
        ":word2vec",
    ],
)

cc_binary(
    name = "libtf_ps_core.so",
    linkopts = ["-Wl,-soname,libtf_ps_core.so"],
    linkshared = True,
    deps = [":core"],
)

# Linking against an empty library of TensorFlow's name records the need for it without its symbol
# versions, which differ between releases.
cc_binary(
    name = "libtensorflow_framework.so.2",
    linkopts = ["-Wl,-soname,libtensorflow_framework.so.2"],
    linkshared = True,
    visibility = ["//visibility:private"],
)

# It links the shared core, not `:core`: the bindings must see the same tables.
cc_binary(
    name = "libtf_ps_ops.so",
    srcs = glob([
        "ops/*.cc",
        "**/*.h",
    ]) + [
        ":libtensorflow_framework.so.2",
        ":libtf_ps_core.so",
    ],
    linkopts = ["-Wl,-rpath,$$ORIGIN"],
    linkshared = True,
    local_defines = ["TF_PS_CHECK_C_API"],
    deps = ["@tensorflow//:c_api_headers"],
)

# These need doctest's header among the system's (Debian: apt install doctest-dev).
cc_library(
    name = "cases",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = ["//cc:core"],
    alwayslink = True,
)

[
    cc_test(
        name = simd,
        env = {"TF_PS_SIMD": simd},
        linkstatic = True,
        deps = [":cases"],
    )
    for simd in ("best", "portable")
]

"""The CPU features and cores that a target may name, as LLVM spells them.

A feature is here if LLVM can pick its instructions for arithmetic, shuffles or memory accesses. A core is
listed with those of them that its name alone turns on.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_V1 = _names("sse sse2")
_V2 = _V1 | _names("popcnt sse3 sse4.1 sse4.2 ssse3")
_V3 = _V2 | _names("avx avx2 bmi bmi2 f16c fma lzcnt movbe")
_V4 = _V3 | _names("avx512bw avx512cd avx512dq avx512f avx512vl")
_ALDER_LAKE = _V3 | _names("avxvnni gfni")
_SIERRA_FOREST = _ALDER_LAKE | _names("avxifma avxneconvert avxvnniint8")
_ICE_LAKE = _V4 | _names("avx512bitalg avx512ifma avx512vbmi avx512vbmi2 avx512vnni avx512vpopcntdq gfni")
_SAPPHIRE_RAPIDS = _ICE_LAKE | _names("avx512bf16 avx512fp16 avxvnni")
_ZEN = _V3 | _names("sse4a")
_ZEN_4 = _ZEN | _ICE_LAKE | _names("avx512bf16")

X86_LEVELS = {"x86-64": _V1, "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
"""From the least to the most."""

MODELS: dict[str, dict[str, frozenset[str]]] = {
    "x86_64": {
        "generic": _V1,
        **X86_LEVELS,
        **dict.fromkeys(("haswell", "broadwell", "skylake"), _V3),
        **dict.fromkeys(("alderlake", "raptorlake", "meteorlake", "gracemont"), _ALDER_LAKE),
        **dict.fromkeys(("sierraforest", "arrowlake"), _SIERRA_FOREST),
        **dict.fromkeys(("arrowlake-s", "lunarlake", "pantherlake"), _SIERRA_FOREST | {"avxvnniint16"}),
        "skylake-avx512": _V4,
        "cascadelake": _V4 | {"avx512vnni"},
        "cooperlake": _V4 | {"avx512vnni", "avx512bf16"},
        **dict.fromkeys(("icelake-client", "icelake-server", "tigerlake", "rocketlake"), _ICE_LAKE),
        **dict.fromkeys(("sapphirerapids", "emeraldrapids", "graniterapids"), _SAPPHIRE_RAPIDS),
        **dict.fromkeys(("znver1", "znver2", "znver3"), _ZEN),
        "znver4": _ZEN_4,
        "znver5": _ZEN_4 | {"avxvnni"},
    },
    # The name of an Arm core turns on extensions that LLVM cannot detect on every system, so none is used.
    "aarch64": {"generic": _names("neon")},
}

FEATURES = {
    "x86_64": frozenset().union(*MODELS["x86_64"].values()),
    "aarch64": _names("bf16 dotprod fullfp16 i8mm neon"),
}


def safe_model(architecture: str, core: str, features: frozenset[str]) -> str:
    """`core`, or a general model if it is unknown or a hypervisor hides features that its name turns on."""
    models = MODELS[architecture]
    choices = (core, *reversed(X86_LEVELS), "generic")
    return next(name for name in choices if name in models and models[name] <= features)

"""Checks a description of a target that comes from outside this process."""

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.target import Target
from zyxc.runtime.host.cpu_models import FEATURES, MODELS
from zyxc.runtime.host.targets import CUDA_ARCHITECTURE, LONGEST_GPU_NAME, MAX_THREADS, SYSTEMS


def validate_target(target: Target) -> None:
    """Refuses a description that LLVM or NVRTC would not understand. LLVM ends the process on one."""
    if problem := _target_problem(target):
        raise BadValueError(f"target: {problem}")


def _target_problem(target: Target) -> str | None:
    if type(target.threads) is not int or not 1 <= target.threads <= MAX_THREADS:
        return f"threads must be a whole number from 1 to {MAX_THREADS}, not {target.threads!r}"
    texts = (target.device, target.architecture, target.system, target.model)
    if not (isinstance(target.features, tuple) and all(isinstance(t, str) for t in texts + target.features)):
        return "device, architecture, system, model and each of the features must be strings"
    if not (isinstance(target.gpu, str) and isinstance(target.gpu_model, str)):
        return "gpu and gpu_model must be strings"
    if len(target.gpu_model) > LONGEST_GPU_NAME or not target.gpu_model.isprintable():
        return f"gpu_model must be at most {LONGEST_GPU_NAME} printable characters"
    if type(target.gpu_bytes) is not int or not 0 <= target.gpu_bytes < 2**63:
        return f"gpu_bytes must be a whole number that is not negative, not {target.gpu_bytes!r}"
    if target.device == "cuda":
        if not CUDA_ARCHITECTURE.fullmatch(target.architecture):
            return f"a CUDA architecture is a name such as sm_90, not {target.architecture!r}"
        plain = Target("cuda", target.architecture, gpu_model=target.gpu_model, gpu_bytes=target.gpu_bytes)
        return None if target == plain else "a CUDA target has no system, features, model or threads"
    if target.device != "cpu":
        return f"device must be cpu or cuda, not {target.device!r}"
    if target.gpu and not CUDA_ARCHITECTURE.fullmatch(target.gpu):
        return f"gpu must be a CUDA architecture such as sm_90, not {target.gpu!r}"
    if not target.gpu and (target.gpu_model or target.gpu_bytes):
        return "a CPU target without a gpu has no gpu_model or gpu_bytes"
    return _cpu_problem(target)


def _cpu_problem(target: Target) -> str | None:
    if target.architecture not in MODELS:
        return f"architecture must be {' or '.join(MODELS)}, not {target.architecture!r}"
    if target.system not in SYSTEMS:
        return f"system must be {' or '.join(SYSTEMS)}, not {target.system!r}"
    if unknown := set(target.features) - FEATURES[target.architecture]:
        return f"{min(unknown)!r} is not a known feature of {target.architecture}"
    if target.features != tuple(sorted(set(target.features))):
        return "features must be sorted, and each given once"
    if target.model not in MODELS[target.architecture]:
        return f"{target.model!r} is not a known model of {target.architecture}"
    if implied := MODELS[target.architecture][target.model].difference(target.features):
        return f"the model {target.model} implies features that are not listed: {', '.join(sorted(implied))}"
    return None
